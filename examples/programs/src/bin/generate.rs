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
    let (model, tokenizer) = (Model::load(path)?, tindra_programs::tokenizer(repository)?);
    let named = |ports: &'_ [Port], prefix: &str| -> Vec<Port> {
        ports
            .iter()
            .filter(|port| port.name().starts_with(prefix))
            .cloned()
            .collect()
    };
    let (past, present) = (
        named(model.inputs(), "past"),
        named(model.outputs(), "present"),
    );
    let mut context = Context::new();
    for port in &past {
        context.set_input(port.name(), empty_cache(port)?);
    }

    let encoding = tokenizer
        .encode(prompt.as_str(), true)
        .map_err(|error| anyhow!(error))?;
    let (mut new, mut seen, mut text) = (
        encoding.get_ids().to_vec(),
        0,
        tokenizer.decode_stream(true),
    );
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
        (seen, new) = (seen + new.len(), vec![token]);
        print!(
            "{}",
            text.step(token)
                .map_err(|error| anyhow!(error))?
                .unwrap_or_default()
        );
        std::io::stdout().flush()?;
    }
    println!();
    eprintln!(
        "{:.1} tokens a second",
        NEW_TOKENS as f64 / start.elapsed().as_secs_f64()
    );
    Ok(())
}

/// One layer's keys or values before any token: `[1, heads, 0, depth]`.
fn empty_cache(port: &Port) -> Result<Tensor> {
    let ty = port.ty().tensor()?;
    let sizes = ty
        .shape()
        .context("the cache has no shape")?
        .iter()
        .enumerate();
    let shape: Vec<usize> = sizes
        .map(|(axis, size)| size.size().unwrap_or(usize::from(axis == 0)))
        .collect();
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
