//! Finds out, without compiling anything or reading large weights, that a request for a variant
//! cannot succeed.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tindra_ir::{Bindings, DType, Fact, Graph, Port, Signature, TensorType, Value};
use tindra_runtime::{self as runtime, Context, RunOptions};

use super::{inference, lock, sizes_disagree};
use crate::source::{ModelSource, VariantKey, axis_symbols};
use crate::{Error, Result};

const MOST_OUTLINES: usize = 4;
const MOST_VERDICTS: usize = 64;
/// An outline keeps no larger constant. Type rules look only at far smaller ones.
const LARGEST_KEPT_CONSTANT: usize = 16 << 10;

/// Remembers its latest findings, the oldest first.
#[derive(Default)]
pub struct Screen {
    /// An *outline* is a variant's graph as imported, without its weights.
    outlines: Mutex<VecDeque<(VariantKey, Result<Arc<Graph>>)>>,
    verdicts: Mutex<VecDeque<Verdict>>,
}

/// Whether a variant's types work out for inputs of which these facts are known.
struct Verdict {
    key: VariantKey,
    inputs: Vec<Fact>,
    result: tindra_ir::Result<()>,
}

fn remember<T>(list: &mut VecDeque<T>, most: usize, item: T) {
    if list.len() == most {
        list.pop_front();
    }
    list.push_back(item);
}

impl Screen {
    /// The variant that a request needs, unless the request cannot succeed. `key` has the
    /// assumptions that the request breaks in `base`.
    pub fn check(
        &self,
        source: &ModelSource,
        base: &Signature,
        mut key: VariantKey,
        context: &Context,
        options: &RunOptions,
    ) -> Result<VariantKey> {
        let mut outline = self.outline(source, &key)?;
        // The fed inputs' symbols are known only now, and they too may disagree.
        if sizes_disagree(outline.signature(), context) {
            key.separate_symbols = true;
            outline = self.outline(source, &key)?;
        }

        // Check what the host would, and then what the operators would.
        let signature = outline.signature();
        let sizes = context.check(signature, options)?;
        check_bounds(signature, &sizes, &source.variant_sizes(signature, base)?)?;
        let Err(cause) = self.infer(&key, &outline, context) else {
            return Ok(key);
        };
        Err(Error::in_variant(
            context.check(base, options).err(),
            runtime::Error::Ir(cause),
        ))
    }

    /// The lock is held while importing, so that a burst of such requests imports once.
    fn outline(&self, source: &ModelSource, key: &VariantKey) -> Result<Arc<Graph>> {
        let mut outlines = lock(&self.outlines);
        if let Some((_, outline)) = outlines.iter().find(|(known, _)| known == key) {
            return outline.clone();
        }
        let outline = source.import_variant(key).map(|mut graph| {
            for value in graph.values() {
                let constant = graph.constant(value);
                if constant.is_some_and(|constant| constant.byte_length() > LARGEST_KEPT_CONSTANT) {
                    graph.take_constant(value);
                }
            }
            Arc::new(graph)
        });
        // A file that cannot be read now may be readable later.
        if outline.is_ok() || source.file.check_unchanged().is_ok() {
            remember(&mut outlines, MOST_OUTLINES, (key.clone(), outline.clone()));
        }
        outline
    }

    fn infer(&self, key: &VariantKey, outline: &Graph, context: &Context) -> tindra_ir::Result<()> {
        let ports = outline.signature().inputs().iter();
        let inputs: Vec<Fact> = ports.map(|port| fact_of(port, context)).collect();
        let is_same = |verdict: &&Verdict| verdict.key == *key && verdict.inputs == inputs;
        if let Some(verdict) = lock(&self.verdicts).iter().find(is_same) {
            return verdict.result.clone();
        }
        let result = inference::check(outline, &inputs);
        let verdict = Verdict {
            key: key.clone(),
            inputs,
            result: result.clone(),
        };
        remember(&mut lock(&self.verdicts), MOST_VERDICTS, verdict);
        result
    }
}

/// What matters of an input: its type, and the value of a flag or a count, which may choose a
/// branch or give a size.
fn fact_of(port: &Port, context: &Context) -> Fact {
    let Some(Ok(tensor)) = context.input(port.name()).map(Value::tensor) else {
        return port.ty().clone().into();
    };
    let is_integer = matches!(tensor.dtype(), DType::Bool | DType::I32 | DType::I64);
    if is_integer && tensor.len() == 1 {
        tensor.clone().into()
    } else {
        TensorType::from(tensor).into()
    }
}

/// Refuses sizes beyond those that the variant would be loaded for.
fn check_bounds(signature: &Signature, sizes: &Bindings, bounds: &Bindings) -> Result<()> {
    for port in signature.inputs() {
        for symbol in axis_symbols(port).flatten() {
            if let (Some(size), Some(most)) = (sizes.get(symbol), bounds.get(symbol))
                && size > most
            {
                let problem =
                    format!("has {symbol} = {size}, but the model was loaded for at most {most}");
                let refusal = tindra_ir::Error::input(port.name(), problem);
                return Err(runtime::Error::Ir(refusal).into());
            }
        }
    }
    Ok(())
}
