// Answers a request of test_transformers_js.py, with no option but the folder's path.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const require = createRequire(`${process.env.ATTNC_NODE}/`);
const { AutoModelForCausalLM, Tensor, env, pipeline } = require("@huggingface/transformers");
env.allowRemoteModels = false;

const tensor = (rows) => new Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]);
const answers = [];
for (const { folder, ids, mask, count, chat, config } of JSON.parse(readFileSync(0, "utf8"))) {
  const settings = { max_new_tokens: count, do_sample: false };
  if (chat) {
    const generate = await pipeline("text-generation", folder);
    const prompt = generate.tokenizer.apply_chat_template(chat, {
      add_generation_prompt: true,
      return_tensor: false,
      return_dict: false,
    });
    const [reply] = await generate(chat, settings);
    answers.push({ prompt, reply: reply.generated_text.at(-1).content });
  } else {
    const model = await AutoModelForCausalLM.from_pretrained(folder, { config });
    const inputs = { input_ids: tensor(ids), attention_mask: tensor(mask) };
    const rows = await model.generate({ ...inputs, ...settings, eos_token_id: [] });
    answers.push(rows.tolist().map((row) => row.slice(ids[0].length).map(Number)));
  }
}
console.log(JSON.stringify({ release: env.version, answers }));
