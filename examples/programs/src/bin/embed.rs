//! Embeds the sentences on the command line, and says how close each is to the first.

use anyhow::{Result, ensure};
use tindra::RunOptions;
use tindra_programs::{Embedder, dot};

fn main() -> Result<()> {
    let texts: Vec<String> = std::env::args().skip(1).collect();
    ensure!(!texts.is_empty(), "usage: embed TEXT...");

    let embedder = Embedder::load()?;
    let mut request = embedder.request(&texts)?;
    embedder.model.run_with(&mut request, &RunOptions::new())?;

    let embeddings = Embedder::embeddings(&request)?;
    for (text, embedding) in texts.iter().zip(&embeddings) {
        let similarity = dot(embedding, &embeddings[0]);
        println!("{similarity:6.3}  {:+.4?}...  {text:?}", &embedding[..3]);
    }
    Ok(())
}
