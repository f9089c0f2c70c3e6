//! Checks what the builder promises, from scratch and without it.

use super::{Graph, NodeId, ValueId};
use crate::error::{Result, ensure};
use crate::{Dim, Fact, Port, Type};

impl Graph {
    /// Checks the order of the nodes, every type, the tables of producers and readers, and the
    /// signature, here and in nested graphs. A graph that fails shows a fault in this crate.
    pub fn verify(&self) -> Result<()> {
        // Walk the nodes in order, and work out each value's definitions and readers anew.
        let mut readers = vec![Vec::new(); self.values.len()];
        let mut definitions = vec![0; self.values.len()];
        for input in &self.inputs {
            ensure!(
                self.producer(*input).is_none(),
                "input {input:?} has a producer"
            );
            definitions[input.index()] += 1;
        }
        for node in self.nodes() {
            for operand in self.operands(node) {
                ensure!(
                    definitions[operand.index()] > 0,
                    "{} reads {operand:?} too early",
                    self.describe(node)
                );
                readers[operand.index()].push(node);
            }
            self.verify_node(node)
                .map_err(|error| error.at(self.describe(node)))?;
            for result in self.results(node) {
                definitions[result.index()] += 1;
            }
        }
        let mut is_output = vec![false; self.values.len()];
        for output in &self.outputs {
            is_output[output.index()] = true;
        }

        // Compare that with what the graph records.
        for (value, mut readers) in self.values().zip(readers) {
            readers.dedup();
            ensure!(
                definitions[value.index()] == 1,
                "{value:?} is not defined exactly once"
            );
            ensure!(
                readers == self.readers(value),
                "the readers of {value:?} are listed wrongly"
            );
            ensure!(
                is_output[value.index()] == self.is_output(value),
                "{value:?} is marked wrongly as an output"
            );
        }
        self.verify_ports(&self.signature.inputs, &self.inputs)?;
        self.verify_ports(&self.signature.outputs, &self.outputs)
    }

    fn verify_node(&self, node: NodeId) -> Result<()> {
        let operands: Vec<&Fact> = self
            .operands(node)
            .iter()
            .map(|&operand| self.fact(operand))
            .collect();
        let inferred = self.op(node).infer(&operands)?;
        let results = self.results(node);
        ensure!(
            inferred.len() == results.len(),
            "has {} results, not {}",
            results.len(),
            inferred.len()
        );
        for (inferred, &result) in inferred.iter().zip(results) {
            let recorded = self.fact(result).ty();
            ensure!(
                self.producer(result) == Some(node),
                "{result:?} names another producer"
            );
            ensure!(
                agrees(inferred.ty(), recorded),
                "gives {}, but {recorded} is recorded",
                inferred.ty()
            );
        }
        for body in self.op(node).bodies() {
            body.verify()?;
        }
        Ok(())
    }

    fn verify_ports(&self, ports: &[Port], values: &[ValueId]) -> Result<()> {
        let types = values.iter().map(|&value| self.fact(value).ty());
        ensure!(
            ports.iter().map(Port::ty).eq(types),
            "the signature's types are not those of its values"
        );
        Ok(())
    }
}

/// Whether two types are equal, apart from sizes that depend on data. The builder gives those
/// symbols, whereas inference leaves them unknown.
fn agrees(inferred: &Type, recorded: &Type) -> bool {
    let forget = |dim: &Dim| {
        if dim.follows_from_inputs() {
            dim.clone()
        } else {
            Dim::UNKNOWN
        }
    };
    inferred.clone().map_dims(|_, dim| forget(dim))
        == recorded.clone().map_dims(|_, dim| forget(dim))
}

#[cfg(test)]
mod tests {
    use crate::op::UnaryOp;
    use crate::{Builder, DType, Graph, TensorType};

    #[test]
    fn each_kind_of_damage_is_found() {
        let mut builder = Builder::new();
        let x = builder
            .input("x", TensorType::new(DType::F32, [2]))
            .unwrap();
        let y = builder.unary(UnaryOp::Relu, x).unwrap();
        let z = builder.unary(UnaryOp::Exp, y).unwrap();
        builder.output("z", z).unwrap();
        let graph = builder.finish().unwrap();
        graph.verify().unwrap();

        let damages: [fn(&mut Graph); 5] = [
            |graph| graph.nodes.swap(0, 1),
            |graph| graph.values[1].fact = TensorType::new(DType::F32, [3]).into(),
            |graph| graph.values[1].readers.clear(),
            |graph| graph.values[1].is_output = true,
            |graph| graph.signature.outputs.clear(),
        ];
        for damage in damages {
            let mut damaged = graph.clone();
            damage(&mut damaged);
            assert!(damaged.verify().is_err());
        }
    }
}
