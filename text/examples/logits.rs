//! Writes the logits of a greedy answer to standard output, as little-endian `f32`, to compare with
//! another engine's. Its tokens go to standard error.
//!
//! ```sh
//! cargo run --release -p tindra-text --example logits -- FOLDER STEPS TOKEN... > logits.bin
//! ```

use std::error::Error;
use std::io::Write;

use tindra::RunOptions;
use tindra_text::{GenerateOptions, Generator};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [folder, steps, prompt @ ..] = &arguments[..] else {
        return Err("usage: logits FOLDER STEPS TOKEN...".into());
    };
    let prompt = prompt
        .iter()
        .map(|token| token.parse())
        .collect::<Result<_, _>>()?;
    let options = GenerateOptions::new()
        .with_temperature(0.0)
        .with_min_tokens(steps.parse()?)
        .with_max_tokens(steps.parse()?)
        .with_logits(true);
    let mut out = std::io::stdout().lock();
    for piece in Generator::load(folder)?.generate(prompt, &options, &RunOptions::new())? {
        let piece = piece?;
        eprintln!("{}", piece.token);
        let bytes: Vec<u8> = piece
            .logits
            .into_iter()
            .flat_map(f32::to_le_bytes)
            .collect();
        out.write_all(&bytes)?;
    }
    Ok(out.flush()?)
}
