"""Describe a picture with the folder of smolvlm.kv: python describe.py FOLDER PICTURE."""

import sys

import transformers
from transformers.image_utils import load_image

import attnc

folder, picture = sys.argv[1:]
processor = transformers.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
question = [{"type": "image"}, {"type": "text", "text": "What is in this picture?"}]
turn = [{"role": "user", "content": question}]
prompt = processor.apply_chat_template(turn, add_generation_prompt=True)
inputs = processor(
    text=prompt, images=[load_image(picture)], do_image_splitting=False, return_tensors="np"
)

driver = attnc.Driver(folder, max_length=256)
logits = driver.step(inputs["input_ids"], {"pixel_values": inputs["pixel_values"][0]})
reply = []
while len(reply) < 40 and (token := int(logits[0].argmax())) != 49279:
    reply.append(token)
    logits = driver.step([[token]])
print(processor.decode(reply).strip())
