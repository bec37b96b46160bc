// For onnx_folders.py: CPU seconds of ONNX files in ONNX Runtime's WebAssembly build, in turns.
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web/wasm";

const { files, jobs } = JSON.parse(readFileSync(0));
ort.env.wasm.numThreads = 1;
ort.env.wasm.wasmBinary = readFileSync(
  new URL("node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.wasm", import.meta.url),
);
const tensor = (rows) =>
  new ort.Tensor("int64", BigInt64Array.from(rows.flat(), BigInt), [rows.length, rows[0].length]);

async function timed(work) {
  const start = process.cpuUsage();
  await work();
  const { user, system } = process.cpuUsage(start);
  return (user + system) / 1e6;
}

const sessions = {};
const seconds = { loading: {} };
const open = (file) => ort.InferenceSession.create(readFileSync(file));
await (await open(Object.values(files)[0])).release(); // the first also compiles the runtime
for (const [name, file] of Object.entries(files)) {
  seconds.loading[name] = [await timed(async () => (sessions[name] = await open(file)))];
}
for (const { what, rounds, feeds } of jobs) {
  seconds[what] = Object.fromEntries(Object.keys(files).map((name) => [name, []]));
  for (let round = -1; round < rounds; round++) {
    for (const [name, session] of Object.entries(sessions)) {
      const given = session.inputNames.map((key) => [key, tensor(feeds[name][key])]);
      const taken = await timed(() => session.run(Object.fromEntries(given)));
      if (round >= 0) seconds[what][name].push(taken);
    }
  }
}
console.log(JSON.stringify(seconds));
