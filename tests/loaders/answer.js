// One request to transformers.js, under Node or in a page.
export async function answer({ pipeline }, { model, task, texts, output, sound }, options) {
  const pipe = await pipeline(task, model, options);
  const inputs = sound
    ? await pipe.processor(Float32Array.from(sound))
    : pipe.tokenizer(output === "ids" ? texts[0] : texts, { padding: true });
  const result =
    output === "ids"
      ? await pipe.model.generate({ ...inputs, max_new_tokens: 6, do_sample: false })
      : (await pipe.model(inputs))[output];
  const first = result.tolist()[0];
  await pipe.dispose();
  return output === "ids" ? first.map(Number) : first;
}
