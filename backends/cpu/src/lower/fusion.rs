//! Chooses which nodes share a step. There are two kinds of group:
//!
//! - A [chain](super::chain) is a GEMM, a convolution or a group norm, with its epilogue.
//! - A *formula* is element-wise nodes of one shape, which run in one pass over memory.
//!
//! A group is lowered where its last node stands, because all that it reads exists by then.

use std::collections::HashMap;

use tindra_backend::Result;
use tindra_ir::{Graph, NodeId, Op, ValueId};

use super::chain::Chain;
use super::elementwise::{can_stay_in_register, is_number};
use super::stages::NodeStage;
use super::{Compiler, group_norm};
use crate::kernels::MAX_OPERANDS;

/// The most nodes in one formula. Its intermediate results must stay in L1.
const LONGEST_FORMULA: usize = 12;

/// What a node is to the group that it belongs to.
pub enum FusionRole {
    /// Part of a group that ends later.
    Absorbed,
    /// The last node of this chain.
    Chain(Chain),
    /// The last of these element-wise nodes, which are in the graph's order.
    Formula(Vec<NodeId>),
}

/// The groups of one graph.
#[derive(Default)]
pub struct Fusion {
    roles: HashMap<NodeId, FusionRole>,
}

impl Fusion {
    /// `None` for a node that is lowered alone.
    pub fn role(&self, node: NodeId) -> Option<&FusionRole> {
        self.roles.get(&node)
    }

    /// Chains have the first pick, and formulas are made of the nodes that they leave.
    pub fn choose(compiler: &mut Compiler<'_>) -> Result<Self> {
        let mut fusion = Self::default();
        fusion.find_chains(compiler)?;
        fusion.find_formulas(compiler);
        Ok(fusion)
    }

    fn is_free(&self, node: NodeId) -> bool {
        !self.roles.contains_key(&node)
    }

    /// Records a group, whose last member gets `role`.
    fn add(&mut self, members: Vec<NodeId>, role: FusionRole) {
        let (&last, earlier) = members.split_last().expect("a group has a node");
        for &node in earlier {
            self.roles.insert(node, FusionRole::Absorbed);
        }
        self.roles.insert(last, role);
    }

    fn find_chains(&mut self, compiler: &mut Compiler<'_>) -> Result<()> {
        // Either of two GEMMs could absorb their sum. Going backward gives it to the later one, so
        // that the earlier one runs where it stands and frees its inputs sooner.
        for node in compiler.graph.nodes().rev() {
            let chain = match (compiler.graph.op(node), compiler.stages.of(node)) {
                (Op::LayerNorm(_), NodeStage::Segment(_)) => {
                    group_norm::start_chain(compiler, node)?
                }
                _ => Chain::start(compiler, node)?,
            };
            if let Some(mut chain) = chain {
                chain.grow(compiler, |next| self.is_free(next))?;
                self.add(chain.nodes.clone(), FusionRole::Chain(chain));
            }
        }
        Ok(())
    }

    /// Goes backward through the free element-wise nodes. Each joins the formula that holds all of
    /// its readers if it can, and otherwise starts a new one.
    fn find_formulas(&mut self, compiler: &Compiler<'_>) {
        let graph = compiler.graph;
        let mut groups = Vec::<FormulaGroup>::new();
        let mut group_of = HashMap::<NodeId, usize>::new();
        for node in graph.nodes().rev() {
            let is_in_segment = matches!(compiler.stages.of(node), NodeStage::Segment(_));
            if !is_in_segment || !self.is_free(node) || !compiler.fits_formula(node) {
                continue;
            }
            let readers = graph.readers(graph.results(node)[0]);
            let index = match common_group(readers, &group_of) {
                Some(index) if groups[index].accepts(compiler, node) => index,
                _ => {
                    groups.push(FormulaGroup::default());
                    groups.len() - 1
                }
            };
            groups[index].add(graph, node);
            group_of.insert(node, index);
        }

        for FormulaGroup { mut members, .. } in groups {
            if members.len() > 1 {
                members.reverse();
                self.add(members.clone(), FusionRole::Formula(members));
            }
        }
    }
}

/// The group that all of these nodes are in, if there is one.
fn common_group(nodes: &[NodeId], group_of: &HashMap<NodeId, usize>) -> Option<usize> {
    let index = group_of.get(nodes.first()?)?;
    let holds_all = nodes.iter().all(|node| group_of.get(node) == Some(index));
    holds_all.then_some(*index)
}

/// A formula while it grows backward from its last node.
#[derive(Default)]
struct FormulaGroup {
    /// From the last to the first.
    members: Vec<NodeId>,
    /// The tensors that the members read from outside the group.
    inputs: Vec<ValueId>,
}

impl FormulaGroup {
    /// Whether `node`, whose readers are all members, can be a member too.
    fn accepts(&self, compiler: &Compiler<'_>, node: NodeId) -> bool {
        let graph = compiler.graph;
        let last = self.members[0];
        let result = graph.results(node)[0];

        // Only the last member's result is stored.
        if graph.is_output(result) || !can_stay_in_register(graph, node) {
            return false;
        }
        // A `Dequantize`'s readers may take its integer operand instead, which must then exist.
        if matches!(graph.op(last), Op::Dequantize(_)) {
            return false;
        }
        let shares_stage = compiler.stages.of(node) == compiler.stages.of(last);
        let shares_shape = graph.fact(result).shape() == graph.fact(graph.results(last)[0]).shape();
        shares_stage
            && shares_shape
            && self.members.len() < LONGEST_FORMULA
            && self.inputs_with(graph, node).len() < MAX_OPERANDS
    }

    fn add(&mut self, graph: &Graph, node: NodeId) {
        self.inputs = self.inputs_with(graph, node);
        self.members.push(node);
    }

    /// What the inputs would be if `node` were a member: its operands in place of its result.
    fn inputs_with(&self, graph: &Graph, node: NodeId) -> Vec<ValueId> {
        let result = graph.results(node)[0];
        let mut inputs = self.inputs.clone();
        inputs.retain(|&input| input != result);
        inputs.extend(
            graph
                .operands(node)
                .iter()
                .filter(|&&operand| !is_number(graph, operand)),
        );
        inputs.sort_unstable();
        inputs.dedup();
        inputs
    }
}
