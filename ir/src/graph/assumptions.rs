//! What a graph's types take for granted about the inputs' sizes.
//!
//! In a `Reshape` whose zeros copy, a size that comes to 0 stands for the operand's size. Types and
//! rewrites take a computed size as it is, or hardly any shape would keep a simple form. So the
//! graph's signature refuses the rare request for which that is wrong, even after the rewrites have
//! merged the node away.

use std::collections::BTreeMap;

use crate::error::{Result, ensure};
use crate::{Bindings, Builder, DType, Dim, Fact, Graph, Op};

/// A computed size in a reshape's target.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ComputedSize {
    size: Dim,
    /// What 0 would stand for. It is unknown if the inputs' sizes do not tell.
    copied: Dim,
}

/// The assumptions of one graph, each with whether its node may be gone.
#[derive(Clone, Debug, Default)]
pub(crate) struct Assumptions(BTreeMap<ComputedSize, bool>);

/// Signatures are equal if they take and give the same, however their graphs are spelled.
impl PartialEq for Assumptions {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Assumptions {}

impl Assumptions {
    /// Notes what the type rule assumes of a reshape whose zeros copy.
    pub fn add_reshape(&mut self, x: &Fact, target: &Fact) {
        for (axis, size) in target.elements().into_iter().flatten().enumerate() {
            let is_computed = size.fixed().is_none() && size.follows_from_inputs();
            let own = x.shape().and_then(|shape| shape.get(axis));
            if !is_computed || own == Some(&size) || Dim::from(0).is_below(&size) {
                continue;
            }
            let copied = own.filter(|own| own.follows_from_inputs());
            let copied = copied.cloned().unwrap_or(Dim::UNKNOWN);
            self.0.entry(ComputedSize { size, copied }).or_default();
        }
    }

    /// Marks all as having lost their nodes, so that copies of the graph inherit them.
    pub fn detach(&mut self) {
        self.0.values_mut().for_each(|is_gone| *is_gone = true);
    }

    /// Takes over what copying the nodes of another graph would not bring along. `translate` gives
    /// that graph's sizes in this one's symbols. Returns false if it cannot.
    pub fn inherit(&mut self, source: &Self, translate: impl Fn(&Dim) -> Dim) -> bool {
        let mut inherited = Vec::new();
        for (computed, _) in source.0.iter().filter(|(_, is_gone)| **is_gone) {
            let [size, copied] = [&computed.size, &computed.copied].map(&translate);
            if !size.follows_from_inputs() {
                return false;
            }
            inherited.push((ComputedSize { size, copied }, true));
        }
        self.0.extend(inherited);
        true
    }

    /// Fails if these sizes break an assumption.
    pub fn check(&self, sizes: &Bindings) -> Result<()> {
        for ComputedSize { size, copied } in self.0.keys() {
            // Any lower size is an error, which its node explains better.
            let Some(value @ -1..=0) = sizes.value(size) else {
                continue;
            };
            // If data decides the operand's size, an empty batch is far likelier than any other,
            // and the node refuses an operand that is not empty.
            ensure!(
                value == 0 && (copied.is_unknown() || sizes.value(copied) == Some(0)),
                "the size {size} in a Reshape's target is {value} where {sizes}, which gives it \
                 another meaning; Tindra supports that only as a constant"
            );
        }
        Ok(())
    }
}

impl Graph {
    /// A copy with a reshape of nothing for each assumption whose node may be gone. Whoever builds
    /// the graph anew from its nodes then makes the same assumptions. `None` if there are none.
    #[doc(hidden)]
    pub fn with_assumptions_as_nodes(&self) -> Result<Option<Self>> {
        let all = self.signature.assumptions.0.iter();
        let mut gone = all
            .filter(|&(computed, &is_gone)| is_gone && !computed.copied.is_unknown())
            .peekable();
        if gone.peek().is_none() {
            return Ok(None);
        }
        let mut builder = Builder::resume(self.clone());
        for (ComputedSize { size, copied }, _) in gone {
            let zero = builder.scalar(DType::F32, 0.0)?;
            let shape = builder.dims(&[copied.clone(), 0.into()])?;
            let nothing = builder.add(Op::Expand, &[zero, shape])?;
            let target = builder.dims(&[size.clone(), 0.into()])?;
            builder.add(Op::Reshape { zero_copies: true }, &[nothing, target])?;
        }
        builder.finish().map(Some)
    }
}
