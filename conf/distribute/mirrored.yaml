strategy: mirrored
