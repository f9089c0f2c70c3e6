//! Classifies a handwritten digit as WebAssembly, on the calling thread. `classify.mjs` calls it,
//! and `.ci/platforms` has the commands that build it.
#![cfg(target_family = "wasm")]

use tindra::{Model, Tensor};
use wasm_bindgen::prelude::{JsError, wasm_bindgen};

/// The digit in a picture of 8 by 8 pixels, according to the ONNX model in `model_file`.
#[wasm_bindgen]
pub fn classify(model_file: Vec<u8>, pixels: Vec<f32>) -> Result<i32, JsError> {
    let model = Model::from_bytes(model_file)?;
    let image = Tensor::from_vec(&[1, 1, 8, 8], pixels)?;
    let outputs = model.run([("image", image)])?;
    let digits: &[i64] = outputs.get("digit")?.as_slice()?;
    Ok(digits[0] as i32)
}
