// Answers requests, one JSON line each, with transformers.js under Node or in headless Chromium.
//   node in_javascript.js CHROMIUM
import { createInterface } from "node:readline";
import * as transformers from "@huggingface/transformers";
import { chromium } from "playwright-core";
import { answer } from "./answer.js";

transformers.env.allowRemoteModels = false;
let browser;

async function open(url) {
  browser ??= await chromium.launch({ executablePath: process.argv[2] });
  const page = await browser.newPage();
  page.setDefaultTimeout(300_000);
  await page.goto(url);
  return page;
}

const loaders = {
  node: (request) => answer(transformers, { ...request, model: request.folder }),

  async chromium(request) {
    const page = await open(request.url);
    return page.evaluate(async (request) => {
      const library = await import("/node_modules/@huggingface/transformers/dist/transformers.min.js");
      Object.assign(library.env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: "/" });
      library.env.backends.onnx.wasm.wasmPaths = `${location.origin}/node_modules/onnxruntime-web/dist/`;
      return (await import("/answer.js")).answer(library, request);
    }, request);
  },

  // Types a query into the example page, and reads its ranking.
  async page({ url, query, screenshot }) {
    const page = await open(url);
    await page.locator("#status", { hasText: /Searched|Could not/ }).waitFor();
    if (query && (await page.isEnabled("#query"))) {
      await page.evaluate(() => (document.getElementById("status").textContent = ""));
      await page.fill("#query", query);
      await page.locator("#status", { hasText: /./ }).waitFor();
    }
    if (screenshot) await page.screenshot({ path: screenshot });
    return [await page.textContent("#status"), ...(await page.locator("li span").allTextContents())];
  },
};

console.log = console.error;
for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  const reply = await loaders[request.loader](request).then(
    (result) => ({ result }),
    (error) => ({ error: String(error.stack ?? error) }),
  );
  process.stdout.write(`${JSON.stringify(reply)}\n`);
}
await browser?.close();
