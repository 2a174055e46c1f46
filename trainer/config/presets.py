"""What `model=preset` means for the rest of a config."""

from trainer.config.schema import Config

TARGET = "trainer.models.presets.preset"
# A preset brings its own preprocessing, so it reads the same files through other functions.
SOURCES = {
    "trainer.data.text.text_file": "trainer.data.preset_text.documents",
    "trainer.data.tables.table": "trainer.data.preset_table.labelled_texts",
    "trainer.data.images.image_folder": "trainer.data.preset_images.labelled_images",
}


def uses_preset(config: Config) -> bool:
    return config.model.get("_target_") == TARGET


def uses_lora(config: Config) -> bool:
    return uses_preset(config) and bool(config.model.get("lora_rank"))
