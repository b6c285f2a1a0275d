"""The limits on one image or video. docs/reference/media.md states them. All but time are checked before decoding."""

MAX_FILE_BYTES = {"image": 32 << 20, "video": 128 << 20}
MAX_DECODE_S = {"image": 30, "video": 120}

MAX_IMAGE_PIXELS = 1 << 26  # This admits the photos of a 64-megapixel phone.
MAX_IMAGE_SIDE = 1 << 16  # Resizing takes about 50 bytes for each pixel of a side, however thin the image is.
MAX_ASPECT_RATIO = 200  # The models' own preprocessing refuses more, except for one that cuts images into tiles.
MAX_MEDIUM_TOKENS = 1 << 18

MAX_FRAME_PIXELS = 4096 * 4096
MAX_VIDEO_FRAMES = 1 << 18  # In the file. This is over two hours at 30 frames a second.
MAX_SAMPLED_FRAMES = 2048
# A sampled frame needs the frames since the last keyframe too. This is as much as 16,000 frames of 1080p.
MAX_DECODED_PIXELS = 1 << 35
