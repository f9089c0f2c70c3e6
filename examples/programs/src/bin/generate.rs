//! Continues a text token by token, with a decoder that takes and gives its key-value cache.
//!
//! The cache is never copied on its way back: each step's `present` tensors are moved into the next
//! step's `past`.

use std::io::Write;
use std::time::Instant;

use anyhow::{Context as _, Result, anyhow, bail};
use tindra::ir::Port;
use tindra::{Context, Model, RunOptions, Tensor, Value};

const NEW_TOKENS: usize = 40;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, repository, prompt] = arguments.as_slice() else {
        bail!("usage: generate MODEL.onnx TOKENIZER_REPOSITORY PROMPT");
    };
    let model = Model::load(path)?;
    let tokenizer = tindra_programs::tokenizer(repository)?;

    // Each layer has cache inputs and, in the same order, cache outputs.
    let past = with_prefix(model.inputs(), "past");
    let present = with_prefix(model.outputs(), "present");
    let mut context = Context::new();
    for port in &past {
        context.set_input(port.name(), empty_cache(port)?);
    }

    let encoding = tokenizer
        .encode(prompt.as_str(), true)
        .map_err(|error| anyhow!(error))?;
    // The first step reads the whole prompt, and each later step only the token before it.
    let mut new = encoding.get_ids().to_vec();
    let mut seen = 0;
    let mut decoder = tokenizer.decode_stream(true);
    let start = Instant::now();
    print!("{prompt}");
    for _ in 0..NEW_TOKENS {
        set_tokens(&model, &mut context, &new, seen)?;
        model.run_with(&mut context, &RunOptions::new())?;
        for (input, output) in past.iter().zip(&present) {
            let cache = std::mem::replace(context.output_mut(output.name())?, Value::None);
            context.set_input(input.name(), cache);
        }

        let token = likeliest(context.output("logits")?.tensor()?)?;
        seen += new.len();
        new = vec![token];

        // A token may end in the middle of a character, and then gives no text yet.
        if let Some(text) = decoder.step(token).map_err(|error| anyhow!(error))? {
            print!("{text}");
        }
        std::io::stdout().flush()?;
    }
    println!();
    eprintln!(
        "{:.1} tokens a second",
        NEW_TOKENS as f64 / start.elapsed().as_secs_f64()
    );
    Ok(())
}

fn with_prefix(ports: &[Port], prefix: &str) -> Vec<Port> {
    ports
        .iter()
        .filter(|port| port.name().starts_with(prefix))
        .cloned()
        .collect()
}

/// One layer's keys or values before any token: `[1, heads, 0, depth]`.
fn empty_cache(port: &Port) -> Result<Tensor> {
    let ty = port.ty().tensor()?;
    let dims = ty.shape().context("the cache has no shape")?;
    let mut shape: Vec<usize> = Vec::new();
    for (axis, dim) in dims.iter().enumerate() {
        // The free axes are the batch, which comes first, and the number of tokens.
        let free_size = if axis == 0 { 1 } else { 0 };
        shape.push(dim.size().unwrap_or(free_size));
    }
    Ok(Tensor::zeros(ty.dtype(), &shape)?)
}

/// Sets the new tokens and, for models that want them, their positions and a mask over all.
fn set_tokens(model: &Model, context: &mut Context, new: &[u32], seen: usize) -> Result<()> {
    for port in model.inputs() {
        let row: Vec<i64> = match port.name() {
            "input_ids" => new.iter().map(|&token| token.into()).collect(),
            "position_ids" => (seen as i64..).take(new.len()).collect(),
            "attention_mask" => vec![1; seen + new.len()],
            _ => continue,
        };
        context.set_input(port.name(), Tensor::from_vec(&[1, row.len()], row)?);
    }
    Ok(())
}

/// The token with the greatest logit after the last position.
fn likeliest(logits: &Tensor) -> Result<u32> {
    let vocabulary = *logits.shape().last().context("the logits are a scalar")?;
    let last = logits
        .as_slice::<f32>()?
        .rchunks(vocabulary)
        .next()
        .context("the prompt has no tokens")?;
    let (token, _) = (0..)
        .zip(last)
        .max_by(|a, b| a.1.total_cmp(b.1))
        .context("there is no vocabulary")?;
    Ok(token)
}
