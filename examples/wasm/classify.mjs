// Runs the example under Node, and checks its answer: node classify.mjs BINDINGS.js
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const { default: tindra } = await import(pathToFileURL(process.argv[2]));
const read = (name) => new Uint8Array(readFileSync(new URL(`../digits/${name}`, import.meta.url)));

// A .npy file ends with its elements.
const pixelBytes = read("seven.npy").slice(-8 * 8 * Float32Array.BYTES_PER_ELEMENT);
const digit = tindra.classify(read("digits.onnx"), new Float32Array(pixelBytes.buffer));
console.log(`digit: ${digit}`);
assert.equal(digit, 7);
