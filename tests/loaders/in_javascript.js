// Answers requests, one JSON line each, with transformers.js under Node or in headless Chromium.
//   node in_javascript.js CHROMIUM
import { createInterface } from "node:readline";
import * as transformers from "@huggingface/transformers";
import * as ort from "onnxruntime-node";
import { chromium } from "playwright-core";
import { answer } from "./answer.js";

transformers.env.allowRemoteModels = false;
let browser, gpuPage;
// WebGPU runs on Chromium's software adapter, so the tests need no GPU.
const args = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-quic"];
const verbose = { logSeverityLevel: 0 };

async function open(url) {
  browser ??= await chromium.launch({ executablePath: process.argv[2], args });
  const page = await browser.newPage();
  page.setDefaultTimeout(300_000);
  await page.goto(url);
  return page;
}

function answerIn(page, request, options) {
  return page.evaluate(async ([request, options]) => {
    const library = await import("/node_modules/@huggingface/transformers/dist/transformers.min.js");
    Object.assign(library.env, { allowRemoteModels: false, allowLocalModels: true, localModelPath: "/" });
    library.env.backends.onnx.wasm.wasmPaths = `${location.origin}/node_modules/onnxruntime-web/dist/`;
    return (await import("/answer.js")).answer(library, request, options);
  }, [request, options]);
}

// The result of `work`, and the lines of ONNX Runtime's log that say where each node runs.
async function withPlacements({ url }, work) {
  gpuPage ??= await open(url);
  const log = [];
  gpuPage.removeAllListeners("console").on("console", (message) => log.push(message.text()));
  const result = await work(gpuPage);
  return [result, log.filter((line) => line.includes("VerifyEachNodeIsAssignedToAnEp"))];
}

const loaders = {
  node: (request) => answer(transformers, { ...request, model: request.folder }),

  // Node's WebGPU runs on Mesa's software adapter, which has shader-f16 where Chromium's has not.
  async node_webgpu(request) {
    const session = await ort.InferenceSession.create(request.needs_f16, { executionProviders: ["webgpu"] });
    await session.run({ x: new ort.Tensor("float16", new Uint16Array(4)) });
    return answer(transformers, { ...request, model: request.folder }, { device: "webgpu" });
  },

  chromium: async (request) => answerIn(await open(request.url), request),

  webgpu: (request) =>
    withPlacements(request, (page) => answerIn(page, request, { device: "webgpu", session_options: verbose })),

  // ONNX Runtime alone. Each feed is its type, values and shape.
  webgpu_session: (request) =>
    withPlacements(request, (page) =>
      page.evaluate(async ([{ file, feeds }, verbose]) => {
        const ort = await import("/node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs");
        const session = await ort.InferenceSession.create(file, { executionProviders: ["webgpu"], ...verbose });
        const given = Object.entries(feeds).map(([name, feed]) => [name, new ort.Tensor(...feed)]);
        const outputs = await session.run(Object.fromEntries(given));
        await session.release();
        return session.outputNames.map((name) => Array.from(outputs[name].data));
      }, [request, verbose]),
    ),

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
