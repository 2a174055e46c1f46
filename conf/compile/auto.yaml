# Every key left null is measured.
measure: true
