"""Records the real SmolVLM's greedy answers. `make reference` runs it."""

import io
import json

import torch
import transformers
from PIL import Image

from pdserve.common.hub.download import find_model
from tests.reference.smolvlm import CASES, NEW_TOKENS, QUESTION, RECORDED, SMOLVLM, draw_picture


def main():
    files = find_model(SMOLVLM, weights=True)
    processor = transformers.AutoProcessor.from_pretrained(files.folder, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(files.folder, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    recorded = {"made_with": f"transformers {transformers.__version__}, FP32, {SMOLVLM} at {files.revision}"}
    for name, options in CASES.items():
        inputs = processor(text=text, images=[Image.open(io.BytesIO(draw_picture()))], return_tensors="pt", **options)
        prompt = inputs["input_ids"][0].tolist()
        answer = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(prompt) :].tolist()
        recorded[name] = {
            "prompt": prompt,
            "answer": answer,
            "text": processor.decode(answer, skip_special_tokens=True),
        }
    RECORDED.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
