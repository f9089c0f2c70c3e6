//! How large a step may be.

use tindra::ModelBuilder;
use tindra::ir::{Caches, Graph};

/// So many streams have caches at once. The others wait.
pub(super) const MOST_ADMITTED: usize = 64;
/// So many caches are kept for later prompts. Each costs every step a little.
pub(super) const MOST_UNOWNED: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    /// The streams in a step.
    pub(super) batch: usize,
    /// The tokens of a prompt in a step. More than 256 would be no faster.
    pub(super) chunk: usize,
    /// The tokens of a stream.
    pub(super) length: usize,
}

impl Bounds {
    /// The bounds that follow from the sizes that a user has set. Where every axis needs a size,
    /// the loader gets the others.
    pub(super) fn agree(
        graph: &Graph,
        mut loader: ModelBuilder,
        length: usize,
    ) -> (Self, ModelBuilder) {
        // Limited memory is planned for the largest batch of the largest chunks.
        let needs_sizes = loader.needs_sizes();
        let (batch, chunk) = if needs_sizes {
            (8, 32)
        } else {
            (MOST_ADMITTED, 256)
        };
        let mut sizes = [batch, chunk, length, MOST_ADMITTED + MOST_UNOWNED];

        // Each named axis, with its position in `sizes`.
        let mut axes = Vec::new();
        for port in graph.signature().inputs() {
            let last_two = match port.name() {
                Caches::PLAN => [3, 3],
                Caches::PAST => [2, 2],
                super::decoder::MASK => [0, 2],
                _ => [0, 1],
            };
            let shape = port.ty().shape().unwrap_or_default();
            let kinds = shape.iter().rev().zip(last_two.into_iter().rev());
            axes.extend(kinds.filter_map(|(size, kind)| Some((size.as_symbol()?.name()?, kind))));
        }
        for &(name, kind) in &axes {
            sizes[kind] = loader.size_of(name).unwrap_or(sizes[kind]).max(1);
        }
        for (name, kind) in axes {
            if needs_sizes && loader.size_of(name).is_none() {
                loader = loader.dim(name, sizes[kind]);
            }
        }
        let [batch, chunk, own_length, _] = sizes;
        (
            Self {
                batch,
                chunk,
                length: length.min(own_length),
            },
            loader,
        )
    }
}
