//! Runs a model that takes tokens, on texts of any lengths.

use std::collections::VecDeque;

use tindra::ir::{Dim, Port};
use tindra::runtime::Pending;
use tindra::{Context, DType, Model, RunOptions, Tensor};

use crate::folder::Folder;
use crate::grouping::{Group, group};
use crate::tokenizer::{Tokenizer, Tokens};
use crate::{Error, Result};

/// What one of a model's inputs holds for each token.
#[derive(Clone, Copy, PartialEq)]
enum Feature {
    Id,
    Mask,
    TypeId,
    Position,
}

impl Feature {
    fn of(port: &Port) -> Result<Self> {
        let feature = match port.name() {
            "input_ids" => Some(Self::Id),
            "attention_mask" => Some(Self::Mask),
            "token_type_ids" => Some(Self::TypeId),
            "position_ids" => Some(Self::Position),
            _ => None,
        };
        let is_integer = matches!(port.ty().dtype(), DType::I64 | DType::I32);
        let is_matrix = port.ty().shape().is_some_and(|shape| shape.len() == 2);
        feature.filter(|_| is_integer && is_matrix).ok_or_else(|| {
            let (name, ty) = (port.name(), port.ty());
            Error::Unsuitable(format!("takes {name:?} of type {ty}, which is not tokens"))
        })
    }

    /// Its value at a position of a text, which may lie in the padding.
    fn value(self, text: &Tokens, position: usize, encoder: &Encoder) -> u32 {
        let is_real = position < text.ids.len();
        match self {
            Self::Id => text
                .ids
                .get(position)
                .copied()
                .unwrap_or(encoder.tokenizer.pad_id),
            Self::Mask => is_real.into(),
            Self::TypeId => text.type_ids.get(position).copied().unwrap_or(0),
            Self::Position if is_real => encoder
                .folder
                .first_position
                .saturating_add(position as u32),
            Self::Position => 0,
        }
    }
}

pub(crate) struct Encoder {
    pub(crate) model: Model,
    pub(crate) folder: Folder,
    pub(crate) tokenizer: Tokenizer,
    /// One for each of the model's inputs.
    features: Vec<Feature>,
    /// The only length that the model takes, if it has one.
    fixed_length: Option<usize>,
    /// The name of the output that is read.
    output: String,
}

impl Encoder {
    pub(crate) fn new(model: Model, folder: Folder, output: &str) -> Result<Self> {
        let features = model.inputs().iter().map(Feature::of);
        let features = features.collect::<Result<Vec<_>>>()?;
        if !features.contains(&Feature::Id) {
            return Err(Error::Unsuitable("takes no input_ids".to_owned()));
        }
        let fixed_size = |axis: usize| {
            let mut shapes = model.inputs().iter().filter_map(|port| port.ty().shape());
            shapes.find_map(|shape| Dim::size(&shape[axis]))
        };
        if let Some(rows) = fixed_size(0).filter(|&rows| rows != 1) {
            return Err(Error::Unsuitable(format!("takes exactly {rows} texts")));
        }
        let fixed_length = fixed_size(1);
        if fixed_length.is_some() && !features.contains(&Feature::Mask) {
            let problem = "takes only one length of text, and no attention_mask";
            return Err(Error::Unsuitable(problem.to_owned()));
        }
        Ok(Self {
            tokenizer: Tokenizer::load(&folder, fixed_length)?,
            folder,
            model,
            features,
            fixed_length,
            output: output.to_owned(),
        })
    }

    /// Gives each text's row of the output to `reduce`, with the number of tokens that the text had
    /// before and after padding. Returns the results in the texts' order.
    pub(crate) async fn run<T: Default + Clone>(
        &self,
        texts: &[Tokens],
        options: &RunOptions,
        reduce: impl Fn(&[f32], Lengths) -> Result<T>,
    ) -> Result<Vec<T>> {
        // Texts share a run only if they cannot affect each other, as dynamic quantization would
        // have them do.
        let most_rows = self.model.network().max_batched_rows().unwrap_or(1);
        let lengths: Vec<usize> = texts.iter().map(|text| text.ids.len()).collect();
        let has_mask = self.features.contains(&Feature::Mask);
        let mut groups = group(&lengths, most_rows, has_mask).into_iter();

        // Only as many groups are under way as keep the threads busy, since their outputs are
        // large.
        let most_under_way = self.model.host().threads() + 1;
        let mut options = options.starting_now().with_fetch([&self.output]);
        let mut under_way = VecDeque::new();
        let mut results = vec![T::default(); texts.len()];
        loop {
            for group in groups.by_ref().take(most_under_way - under_way.len()) {
                let padded = self.fixed_length.unwrap_or(lengths[group[0]]);
                under_way.push_back((self.submit(texts, &group, padded, &options)?, group, padded));
                // Once a call is admitted, a full queue must not fail it halfway.
                options = options.with_wait_for_room(true);
            }
            let Some((pending, group, padded)) = under_way.pop_front() else {
                return Ok(results);
            };
            let context = pending.await.into_result()?;
            let output = as_f32(context.output(&self.output)?.tensor()?)?;
            if output.shape().first() != Some(&group.len()) || output.is_empty() {
                return Err(Error::Unsuitable(format!(
                    "gives shape {:?} for {} texts",
                    output.shape(),
                    group.len()
                )));
            }
            let rows = output.as_slice::<f32>()?.chunks(output.len() / group.len());
            for (&text, row) in group.iter().zip(rows) {
                let real = lengths[text];
                results[text] = reduce(row, Lengths { real, padded })?;
            }
        }
    }

    fn submit(
        &self,
        texts: &[Tokens],
        group: &Group,
        length: usize,
        options: &RunOptions,
    ) -> Result<Pending> {
        let shape = [group.len(), length];
        let mut context = Context::new();
        for (port, feature) in self.model.inputs().iter().zip(&self.features) {
            let row = |&text: &usize| {
                (0..length).map(move |position| feature.value(&texts[text], position, self))
            };
            let values = group.iter().flat_map(row);
            let tensor = match port.ty().dtype() {
                DType::I32 => Tensor::from_vec(&shape, values.map(|x| x as i32).collect()),
                _ => Tensor::from_vec(&shape, values.map(i64::from).collect()),
            };
            context.set_input(port.name(), tensor?);
        }
        Ok(self.model.submit(context, options)?)
    }
}

/// The numbers of a text's tokens.
#[derive(Clone, Copy)]
pub(crate) struct Lengths {
    pub(crate) real: usize,
    pub(crate) padded: usize,
}

fn as_f32(tensor: &Tensor) -> Result<Tensor> {
    if tensor.dtype() == DType::F32 {
        return Ok(tensor.clone());
    }
    let elements = tensor.to_floats()?.into_iter().map(|x| x as f32);
    Ok(Tensor::from_vec(tensor.shape(), elements.collect())?)
}
