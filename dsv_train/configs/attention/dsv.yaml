# Groups of 128 queries choose tiles of 64 keys.
kind: dsv
