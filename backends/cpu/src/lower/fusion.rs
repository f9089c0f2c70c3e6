//! Chooses which nodes share a step. A group is lowered where its last node stands, when all it
//! reads exists.

use std::collections::HashMap;

use tindra_backend::Result;
use tindra_ir::{NodeId, Op, ValueId};

use super::chain::Chain;
use super::elementwise::{can_stay_in_register, float_function, is_number};
use super::stages::Place;
use super::{Compiler, group_norm};
use crate::kernels::MAX_OPERANDS;

/// The most nodes in one formula. Its registers must stay in the first cache.
const LONGEST_FORMULA: usize = 12;

pub enum Role {
    /// Part of a group that ends later.
    Absorbed,
    /// The end of a product and its epilogue.
    Chain(Chain),
    /// The end of these element-wise nodes, in order.
    Formula(Vec<NodeId>),
}

#[derive(Default)]
pub struct Fusion {
    roles: HashMap<NodeId, Role>,
}

struct Group {
    /// From the last to the first.
    members: Vec<NodeId>,
    inputs: Vec<ValueId>,
}

impl Fusion {
    pub fn role(&self, node: NodeId) -> Option<&Role> {
        self.roles.get(&node)
    }

    pub fn choose(compiler: &mut Compiler<'_>) -> Result<Self> {
        let mut fusion = Self::default();
        // Going backward gives a sum of two products to the later, so that the earlier's inputs are
        // freed sooner.
        for node in compiler.graph.nodes().rev() {
            let chain = match (compiler.graph.op(node), compiler.stages.place(node)) {
                (Op::LayerNorm(_), Place::Segment(_)) => group_norm::start_chain(compiler, node)?,
                _ => Chain::start(compiler, node)?,
            };
            let Some(mut chain) = chain else { continue };
            while chain.grow(compiler, |next| !fusion.roles.contains_key(&next))? {}
            fusion.add(chain.nodes.clone(), Role::Chain(chain));
        }
        fusion.group_formulas(compiler);
        Ok(fusion)
    }

    fn add(&mut self, members: Vec<NodeId>, role: Role) {
        let (&last, earlier) = members.split_last().expect("a group has a node");
        self.roles
            .extend(earlier.iter().map(|&node| (node, Role::Absorbed)));
        self.roles.insert(last, role);
    }

    /// A node joins the formula that holds all its readers, if it has that formula's shape.
    fn group_formulas(&mut self, compiler: &Compiler<'_>) {
        let (graph, stages) = (compiler.graph, compiler.stages);
        let (mut groups, mut group_of) = (Vec::<Group>::new(), HashMap::<NodeId, usize>::new());
        for node in graph.nodes().rev() {
            let is_free =
                matches!(stages.place(node), Place::Segment(_)) && !self.roles.contains_key(&node);
            if !is_free || float_function(graph, node).is_none() {
                continue;
            }
            let result = graph.results(node)[0];
            let with_operands = |inputs: &[ValueId]| {
                let operands = graph
                    .operands(node)
                    .iter()
                    .filter(|&&operand| !is_number(graph, operand));
                let mut inputs: Vec<ValueId> = inputs
                    .iter()
                    .chain(operands)
                    .copied()
                    .filter(|&x| x != result)
                    .collect();
                inputs.sort_unstable();
                inputs.dedup();
                inputs
            };
            let readers = graph.readers(result);
            let joined = readers.first().and_then(|reader| group_of.get(reader)).copied().filter(|&index| {
                let Group { members, inputs } = &groups[index];
                readers.iter().all(|reader| group_of.get(reader) == Some(&index))
                    && !graph.is_output(result)
                    // Its readers may take the bytes instead, which must then exist.
                    && !matches!(graph.op(members[0]), Op::Dequantize(_))
                    && can_stay_in_register(graph, node)
                    && stages.place(node) == stages.place(members[0])
                    && graph.fact(result).shape() == graph.fact(graph.results(members[0])[0]).shape()
                    && members.len() < LONGEST_FORMULA
                    && with_operands(inputs).len() < MAX_OPERANDS
            });
            let index = joined.unwrap_or_else(|| {
                groups.push(Group {
                    members: Vec::new(),
                    inputs: Vec::new(),
                });
                groups.len() - 1
            });
            groups[index].inputs = with_operands(&groups[index].inputs);
            groups[index].members.push(node);
            group_of.insert(node, index);
        }
        for Group { mut members, .. } in groups.into_iter().filter(|group| group.members.len() > 1)
        {
            members.reverse();
            self.add(members.clone(), Role::Formula(members));
        }
    }
}
