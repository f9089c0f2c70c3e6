//! Prints an embedding for each text: `cargo run -- FOLDER TEXT...`
//!
//! The folder is a download of a model such as `Xenova/all-MiniLM-L6-v2`.

use std::error::Error;
use std::path::Path;

use fastembed::{Pooling, TextEmbedding, TokenizerFiles, UserDefinedEmbeddingModel};

fn main() -> Result<(), Box<dyn Error>> {
    ort::set_api(tindra_ort::api());

    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (folder, texts) = arguments.split_first().ok_or("give a folder and texts")?;
    let read = |name| std::fs::read(Path::new(folder).join(name));
    let tokenizer = TokenizerFiles {
        tokenizer_file: read("tokenizer.json")?,
        config_file: read("config.json")?,
        special_tokens_map_file: read("special_tokens_map.json")?,
        tokenizer_config_file: read("tokenizer_config.json")?,
    };
    let files = UserDefinedEmbeddingModel::new(read("onnx/model.onnx")?, tokenizer);
    let files = files.with_pooling(Pooling::Mean);
    let mut model = TextEmbedding::try_new_from_user_defined(files, Default::default())?;

    println!("{:?}", model.embed(texts, None)?);
    Ok(())
}
