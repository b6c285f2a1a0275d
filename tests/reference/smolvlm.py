"""The picture and the questions for which the real SmolVLM's greedy answers are recorded."""

import io
from pathlib import Path

from PIL import Image, ImageDraw

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
RECORDED = Path(__file__).parent / "smolvlm_greedy.json"
QUESTION = "Describe this picture."
NEW_TOKENS = 24
# The options of its processor. They give one tile, and two with their overview; the default would give nine.
CASES = {"whole": {"do_image_splitting": False}, "tiled": {"size": {"longest_edge": 1024}}}


def draw_picture():
    """A red disc and a blue square, as a PNG."""
    image = Image.new("RGB", (640, 320), "white")
    pen = ImageDraw.Draw(image)
    pen.ellipse((60, 60, 260, 260), fill="red")
    pen.rectangle((380, 60, 580, 260), fill="blue")
    output = io.BytesIO()
    image.save(output, "PNG")
    return output.getvalue()
