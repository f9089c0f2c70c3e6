//! Proves that a graph treats the rows of its inputs independently, so that requests can be joined
//! along the first axis.
//!
//! The proof follows the *batch*, which is the size of the inputs' first axes, through the graph.
//! Each value gets a [`Content`]: how it relates to what the same value would be if each row ran
//! alone. A node that no rule covers mixes the rows, so the proof errs only towards refusing.
//!
//! | File | Rules for |
//! |---|---|
//! | [`passage`] | Operators that carry an axis from their operands to their results |
//! | [`numbering`] | Indices that hold their own row's number, as in `x[arange(batch), i]` |

mod numbering;
mod passage;

use std::collections::BTreeSet;

use self::numbering::Numbering;
use crate::error::{Result, ensure, invalid};
use crate::op::MapOp;
use crate::{Dim, Fact, Graph, NodeId, Op, Symbol, ValueId};

const MIXES: &str = "may make one row depend on another";
const READS_BATCH: &str = "computes with the number of rows";
const HAS_EFFECT: &str = "has an effect, which a batch would share";
const SHARES_SCALE: &str = "gives all rows one scale";

/// Where the rows lie in a tensor. Its `axis` is three axes merged: `[outer, batch, inner]`.
#[derive(Clone, Debug, PartialEq)]
struct Layout {
    axis: usize,
    outer: Dim,
}

impl Layout {
    /// Each row is one stretch of `axis`.
    fn along(axis: usize) -> Self {
        let outer = 1.into();
        Self { axis, outer }
    }
}

/// How a value of a batch relates to that value for each row alone.
#[derive(Clone, Debug)]
enum Content {
    /// It is the same.
    Shared,
    /// It is a few sizes, some of which count the rows.
    Sizes,
    /// It is those values side by side.
    Rows(Layout),
    /// As `Rows`, but for a term that tells the row's number.
    Numbered(Layout, Numbering),
    /// Nothing is known, because of this node, and for this reason.
    Mixed(NodeId, &'static str),
}

impl Graph {
    /// Succeeds if joining requests along the first axis of each input, and splitting each output
    /// along its first axis, gives every request the answer that it would get alone.
    ///
    /// Each request's inputs must have equally many rows, and the requests must agree in all other
    /// sizes.
    ///
    /// # Errors
    /// If that cannot be proved. The error names the input, node or output in the way.
    pub fn check_independent_rows(&self) -> Result<()> {
        let mut proof = Proof::start(self)?;
        for node in self.nodes() {
            ensure!(
                !self.op(node).has_effect(),
                "{} {HAS_EFFECT}",
                self.describe(node)
            );
            for (position, &result) in self.results(node).iter().enumerate() {
                proof.contents[result.index()] = proof.follow(node, position);
            }
        }
        for (port, mut value) in self.named_outputs() {
            // A list of maps is split as its values are.
            if let Some((Op::Map(MapOp::Zip(_)), &[values])) = self.definition(value) {
                value = values;
            }
            match proof.content(value) {
                Content::Rows(layout) if *layout == Layout::along(0) => {}
                Content::Mixed(node, reason) => {
                    return Err(invalid!("{} {reason}", self.describe(*node)));
                }
                Content::Numbered(..) | Content::Sizes => {
                    return Err(invalid!("output {:?} counts the rows", port.name()));
                }
                _ => {
                    let name = port.name();
                    return Err(invalid!(
                        "the first axis of output {name:?} is not the rows"
                    ));
                }
            }
        }
        Ok(())
    }
}

struct Proof<'a> {
    graph: &'a Graph,
    /// The first sizes of the inputs, which are taken to be equal.
    batch_symbols: BTreeSet<Symbol>,
    /// Stands for them all.
    batch: Dim,
    /// For each value.
    contents: Vec<Content>,
}

impl<'a> Proof<'a> {
    fn start(graph: &'a Graph) -> Result<Self> {
        let ports = graph.signature().inputs();
        let mut batch_symbols = BTreeSet::new();
        let mut batch = None;
        for port in ports {
            let first = port.ty().shape().and_then(<[Dim]>::first);
            let Some(symbol) = first.and_then(Dim::as_symbol) else {
                let name = port.name();
                return Err(invalid!("input {name:?} does not take any number of rows"));
            };
            batch_symbols.insert(symbol.clone());
            batch = first;
        }
        let mut proof = Self {
            graph,
            batch_symbols,
            batch: batch.ok_or_else(|| invalid!("it has no inputs"))?.clone(),
            contents: vec![Content::Shared; graph.values().len()],
        };
        for (port, &input) in ports.iter().zip(graph.inputs()) {
            let layout = Layout::along(0);
            ensure!(
                proof.suits(input, &layout),
                "input {:?} has the number of rows on another axis too",
                port.name()
            );
            proof.contents[input.index()] = Content::Rows(layout);
        }
        Ok(proof)
    }

    fn content(&self, value: ValueId) -> &Content {
        &self.contents[value.index()]
    }

    /// A size, given that all inputs have equally many rows.
    fn unified(&self, dim: &Dim) -> Dim {
        if self.batch_symbols.len() == 1 {
            return dim.clone();
        }
        let replacement = |symbol: &Symbol| {
            let is_batch = self.batch_symbols.contains(symbol);
            is_batch.then(|| self.batch.clone())
        };
        dim.substitute(&replacement)
    }

    fn shape(&self, value: ValueId) -> Option<Vec<Dim>> {
        let shape = self.graph.fact(value).shape()?;
        Some(shape.iter().map(|dim| self.unified(dim)).collect())
    }

    /// Whether a size is known to be the same for any number and any content of rows.
    fn is_shared(&self, dim: &Dim) -> bool {
        let mut counts_rows = false;
        dim.visit_symbols(&mut |symbol| counts_rows |= self.batch_symbols.contains(symbol));
        dim.follows_from_inputs() && !counts_rows
    }

    /// `dim / divisor`, if that is exact and shared.
    fn shared_quotient(&self, dim: &Dim, divisor: &Dim) -> Option<Dim> {
        let quotient = dim.div_floor(divisor);
        (self.is_shared(&quotient) && &quotient * divisor == *dim).then_some(quotient)
    }

    /// The one axis of a value whose size is not shared.
    fn batch_axis(&self, value: ValueId) -> Option<usize> {
        let shape = self.shape(value)?;
        let mut axes = (0..shape.len()).filter(|&axis| !self.is_shared(&shape[axis]));
        axes.next().filter(|_| axes.next().is_none())
    }

    /// Whether a value's shape has room for the rows where `layout` says, and only there.
    fn suits(&self, value: ValueId, layout: &Layout) -> bool {
        let has_room = |shape: Vec<Dim>| {
            let blocks = &layout.outer * &self.batch;
            self.shared_quotient(&shape[layout.axis], &blocks).is_some()
        };
        self.batch_axis(value) == Some(layout.axis) && self.shape(value).is_some_and(has_room)
    }

    /// The content of one of a node's results.
    fn follow(&self, node: NodeId, position: usize) -> Content {
        let result = self.graph.results(node)[position];
        if let Some(content) = self.known_elements(self.graph.fact(result)) {
            return content;
        }
        let op = self.graph.op(node);
        let operands = || self.graph.operands(node).iter().map(|&x| self.content(x));
        if let Some(mixed) = operands().find(|x| matches!(x, Content::Mixed(..))) {
            return mixed.clone();
        }
        let reads_sizes = matches!(op, Op::Dims(_));
        if !reads_sizes && operands().all(|x| matches!(x, Content::Shared)) {
            return Content::Shared;
        }

        let has_rows = operands().any(|x| matches!(x, Content::Rows(_)));
        let is_numbered = operands().any(|x| matches!(x, Content::Numbered(..)));
        let content = if is_numbered || matches!(op, Op::Range) {
            self.follow_numbering(node)
        } else if has_rows {
            self.carry_rows(node, position).map(Content::Rows)
        } else {
            self.repeat_shared(node).map(Content::Rows)
        };
        // Whatever a rule says, the result's shape must bear it out.
        let is_borne_out = |content: &Content| match content {
            Content::Rows(layout) | Content::Numbered(layout, _) => self.suits(result, layout),
            _ => false,
        };
        let reason = match op {
            Op::DynamicQuantize => SHARES_SCALE,
            _ if has_rows => MIXES,
            _ => READS_BATCH,
        };
        content
            .filter(is_borne_out)
            .unwrap_or(Content::Mixed(node, reason))
    }

    /// The content of a small tensor whose elements follow from the inputs' shapes.
    fn known_elements(&self, fact: &Fact) -> Option<Content> {
        // An empty tensor has no unknown elements, but its shape may still count the rows.
        fact.ty().tensor().ok()?.fixed_shape()?;
        let elements = fact.elements()?;
        if !elements.iter().all(Dim::follows_from_inputs) {
            None
        } else if elements
            .iter()
            .all(|dim| self.is_shared(&self.unified(dim)))
        {
            Some(Content::Shared)
        } else {
            Some(Content::Sizes)
        }
    }

    /// The layout of a shared tensor that is repeated for each row.
    fn repeat_shared(&self, node: NodeId) -> Option<Layout> {
        let &x = self.graph.operands(node).first()?;
        let result = self.graph.results(node)[0];
        let axis = self.batch_axis(result)?;
        let shape = self.shape(x)?;
        let new_axes = self.graph.fact(result).rank()?.checked_sub(shape.len())?;
        let repeats = match self.graph.op(node) {
            Op::Expand => axis < new_axes || shape[axis - new_axes].is(1),
            Op::Tile => true,
            _ => false,
        };
        let is_shared = matches!(self.content(x), Content::Shared);
        (repeats && is_shared).then(|| Layout::along(axis))
    }

    /// The layout of the first operand's elements under the result's shape.
    fn reshape(&self, node: NodeId, layout: &Layout) -> Option<Layout> {
        let (&x, targets) = self.graph.operands(node).split_first()?;
        let is_known = |&x: &ValueId| matches!(self.content(x), Content::Shared | Content::Sizes);
        if !targets.iter().all(is_known) {
            return None;
        }
        // In row-major order, as many blocks of rows follow each other before as after.
        let result = self.graph.results(node)[0];
        let axis = self.batch_axis(result)?;
        let blocks = self.shape(x)?[..layout.axis].iter().product::<Dim>() * &layout.outer;
        let leading: Dim = self.shape(result)?[..axis].iter().product();
        let outer = self.shared_quotient(&blocks, &leading)?;
        Some(Layout { axis, outer })
    }
}
