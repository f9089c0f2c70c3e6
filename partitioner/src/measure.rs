//! The footprint of a partition. Sizes that depend on data are left out of it: a run gets their
//! memory from what its device has free.

use tindra_ir::{Dim, Graph, Symbol};

use crate::cut::input_dims;
use crate::{BackendSpec, Error, Footprint, Memory, Partitioner, Result};

/// A backend needs a size for every symbol of a partition's inputs, even if it depends on an
/// earlier partition's data. These are tried in turn, since an operator may refuse a small one.
const STAND_IN_SIZES: [usize; 3] = [1, 16, 256];

impl Partitioner {
    /// The footprint of `graph` on `backend`, at the largest sizes.
    pub(crate) fn measure(&self, graph: &Graph, backend: &BackendSpec) -> Result<Footprint> {
        let mut from_data = Vec::new();
        for symbol in input_dims(graph).filter_map(Dim::as_symbol) {
            if self.sizes.get(symbol).is_some() {
                continue;
            }
            if self.input_symbols.contains(symbol) {
                let name = symbol.name().unwrap_or_default();
                return Err(Error::Unbounded(name.to_owned()));
            }
            from_data.push(symbol);
        }
        let unmeasurable = |reason: String| Error::Unmeasurable {
            backend: backend.name().to_owned(),
            reason,
        };

        // Each slot holds the inputs and outputs, as well as the backend's arena.
        let signature = graph.signature();
        let mut port_bytes = 0usize;
        for port in signature.inputs().iter().chain(signature.outputs()) {
            if !port.ty().shape().is_some_and(|dims| self.has_sizes(dims)) {
                continue;
            }
            match port.ty().tensor().and_then(|ty| ty.bytes(&self.sizes)) {
                Ok(bytes) => port_bytes = port_bytes.saturating_add(bytes),
                Err(error) => return Err(unmeasurable(format!("{:?}: {error}", port.name()))),
            }
        }
        let memory = if from_data.is_empty() {
            let memory = backend.capabilities.memory(graph, &self.sizes);
            memory.map_err(unmeasurable)?
        } else {
            self.memory_at_stand_ins(graph, backend, &from_data)?
        };
        let per_slot = port_bytes.saturating_add(memory.arena());
        Ok(Footprint::new(memory.constants(), per_slot))
    }

    fn has_sizes(&self, dims: &[Dim]) -> bool {
        let mut has_sizes = true;
        for dim in dims {
            dim.visit_symbols(&mut |symbol| has_sizes &= self.sizes.get(symbol).is_some());
        }
        has_sizes
    }

    /// The backend's memory with small sizes for the symbols `from_data`, or else the constants as
    /// they are.
    fn memory_at_stand_ins(
        &self,
        graph: &Graph,
        backend: &BackendSpec,
        from_data: &[&Symbol],
    ) -> Result<Memory> {
        let mut sizes = self.sizes.clone();
        for size in STAND_IN_SIZES {
            for symbol in from_data {
                sizes.set(symbol, size)?;
            }
            if let Ok(memory) = backend.capabilities.memory(graph, &sizes) {
                // Only a size of 1 is sure not to reserve more than the data call for.
                let arena = if size == 1 { memory.arena() } else { 0 };
                return Ok(Memory::new(memory.constants(), arena));
            }
        }
        Ok(Memory::new(graph.constant_bytes(), 0))
    }
}
