//! Chooses where results go, and copies what is not laid out as a kernel needs it.

use std::cmp::Reverse;

use tindra_backend::Result;
use tindra_ir::op::resolve_axis;
use tindra_ir::{DType, Dim, Element, NodeId, Op, ValueId};

use super::draft::Backing;
use super::segment::Lowering;
use super::stages::NodeStage;
use super::view::{View, row_major, with_innermost};
use crate::kernels::convert::is_float;
use crate::kernels::copy::Copy;
use crate::kernels::function::Function;

/// How many concatenations deep a result is written into place.
const DEEPEST_NESTING: usize = 16;

/// How many of a concatenation's operands are written into place. Finding each one's place takes
/// quadratic time, and the parts of so long a list are small anyway.
const MAX_OPERANDS_IN_PLACE: usize = 64;

/// Rows of a multiple of this many floats, or 2 KiB, compete for a few cache sets while a GEMM
/// reads them.
const ALIASING_ROW_LENGTH: usize = 512;

/// The floats that are added to such rows: one cache line.
const ROW_PADDING: usize = 16;

/// The type in which computed elements are kept: `f32` for any float, and otherwise their own.
pub fn widened(dtype: DType) -> DType {
    if is_float(dtype) { DType::F32 } else { dtype }
}

impl Lowering<'_, '_> {
    /// A view's axes from the outermost in memory to the innermost. An axis that is broadcast has
    /// no place in memory, and keeps its position.
    pub fn order_of(&self, view: &View) -> Vec<usize> {
        let typical = &self.compiler.stages.typical;
        let positions: Vec<usize> = (0..view.rank())
            .filter(|&axis| !view.is_broadcast_along(axis))
            .collect();
        let mut by_stride = positions.clone();
        by_stride.sort_by_cached_key(|&axis| Reverse(typical.evaluate(&view.strides[axis]).ok()));

        let mut order = row_major(view.rank());
        for (position, axis) in positions.into_iter().zip(by_stride) {
            order[position] = axis;
        }
        order
    }

    /// A new buffer of the arena, with its axes in `order`.
    pub fn new_buffer(&mut self, dtype: DType, shape: &[Dim], order: &[usize]) -> View {
        self.draft
            .buffer(Backing::Arena, dtype, shape, order, self.label())
    }

    /// A constant vector that the graph does not have.
    pub fn new_constant<T: Element + bytemuck::NoUninit>(
        &mut self,
        elements: &[T],
    ) -> Result<View> {
        let block = self.compiler.constants.packer.store.copy(elements)?;
        let shape = [elements.len().into()];
        Ok(self
            .draft
            .buffer(Backing::Constant(block), T::DTYPE, &shape, &[0], ""))
    }

    /// The type in which a computed value is kept.
    pub fn stored_dtype(&self, value: ValueId) -> DType {
        widened(self.graph.fact(value).dtype())
    }

    /// Finds room for a value, and records that it lies there.
    ///
    /// If a concatenation reads the value, the room is its place in that one's result, so long as
    /// that `suits` the kernel. Otherwise it is a new buffer with the axes in `order`.
    pub fn allocate(
        &mut self,
        value: ValueId,
        dtype: DType,
        order: &[usize],
        suits: &dyn Fn(&View) -> bool,
    ) -> View {
        self.allocate_nested(value, dtype, order, suits, 0)
    }

    /// Does the work of [`Self::allocate`]: puts the value in its slice of a concatenation's
    /// result if the kernel can write there (`suits`), and otherwise in a new buffer.
    ///
    /// That result may itself lie in another concatenation's, and so on. `depth` counts those
    /// levels, to bound the recursion.
    fn allocate_nested(
        &mut self,
        value: ValueId,
        dtype: DType,
        order: &[usize],
        suits: &dyn Fn(&View) -> bool,
        depth: usize,
    ) -> View {
        let view = match self.place_in_concat(value, dtype, order, depth) {
            Some(place) if suits(&place) => self.draft.part(place),
            _ => self.new_buffer(dtype, self.shape(value), order),
        };
        self.views.insert(value, view.clone());
        view
    }

    /// The slice that `value` fills of a concatenation's result, if it can be written there at
    /// once. This allocates that result, if no other operand has.
    fn place_in_concat(
        &mut self,
        value: ValueId,
        dtype: DType,
        order: &[usize],
        depth: usize,
    ) -> Option<View> {
        if !self.compiler.options.optimize() || depth == DEEPEST_NESTING || self.escapes(value) {
            return None;
        }
        let (concat, axis) = self.concat_reading(value)?;
        let operands = self.graph.operands(concat);
        let position = operands
            .iter()
            .take(MAX_OPERANDS_IN_PLACE)
            .position(|&x| x == value)?;

        // The value must be known to match the result, in its type and along all other axes.
        let joined = self.graph.results(concat)[0];
        let shape = self.shape(value);
        let axis = resolve_axis(axis, shape.len()).ok()?;
        let agrees = (0..shape.len()).all(|k| k == axis || shape[k] == self.shape(joined)[k]);
        if !agrees || dtype != self.stored_dtype(joined) {
            return None;
        }

        let whole = self.allocate_concat(joined, order, depth + 1);
        let earlier = &operands[..position];
        let start: Dim = earlier
            .iter()
            .map(|&operand| &self.shape(operand)[axis])
            .sum();
        Some(whole.slice(axis, &start, &shape[axis]))
    }

    /// The first concatenation in this segment that reads `value`, and its axis.
    fn concat_reading(&self, value: ValueId) -> Option<(NodeId, i64)> {
        for &reader in self.graph.readers(value) {
            if let Op::Concat { axis } = self.graph.op(reader)
                && self.compiler.stages.of(reader) == NodeStage::Segment(self.level)
            {
                return Some((reader, *axis));
            }
        }
        None
    }

    /// The room for a concatenation's result. Whichever operand asks first decides its order,
    /// unless it leaves the segment and so must be row-major.
    pub fn allocate_concat(&mut self, joined: ValueId, order: &[usize], depth: usize) -> View {
        if let Some(view) = self.views.get(&joined) {
            return view.clone();
        }
        let order = if self.escapes(joined) {
            row_major(order.len())
        } else {
            order.to_vec()
        };
        self.allocate_nested(joined, self.stored_dtype(joined), &order, &|_| true, depth)
    }

    /// Finds room for a value, and returns it as a matrix whose columns are the axes of `order`
    /// from position `cut` on.
    pub fn allocate_rows(&mut self, value: ValueId, order: &[usize], cut: usize) -> View {
        let as_matrix = |view: &View| view.permute(order).merge(&[cut]);
        if let Some(padded) = self.allocate_padded(value, order) {
            return as_matrix(&padded).expect("only the rows are padded");
        }
        let suits = |view: &View| as_matrix(view).is_some();
        let view = self.allocate(value, self.stored_dtype(value), order, &suits);
        as_matrix(&view).expect("a dense buffer is a matrix")
    }

    /// Room for a value with a gap after each row, if its rows would [alias](ALIASING_ROW_LENGTH)
    /// in the caches without one, and none of its readers minds the gaps.
    fn allocate_padded(&mut self, value: ValueId, order: &[usize]) -> Option<View> {
        let graph = self.graph;
        let shape = self.shape(value);
        let &inner = order.last()?;
        let columns = shape[inner].size()?;
        if columns == 0 || columns % ALIASING_ROW_LENGTH != 0 {
            return None;
        }
        let reads_row_by_row = |&reader: &NodeId| match graph.op(reader) {
            Op::MatMul(_) => inner + 1 == shape.len(),
            Op::Conv(_) => inner == 1,
            Op::Binary(_) => true,
            _ => false,
        };
        if self.escapes(value) || !graph.readers(value).iter().all(reads_row_by_row) {
            return None;
        }

        let mut padded_shape = shape.to_vec();
        padded_shape[inner] = (columns + ROW_PADDING).into();
        let buffer = self.new_buffer(self.stored_dtype(value), &padded_shape, order);
        let view = buffer.slice(inner, &0.into(), &columns.into());
        self.views.insert(value, view.clone());
        Some(view)
    }

    /// Gives each result of a node a row-major buffer of its own element type.
    pub fn allocate_plain_results(&mut self, node: NodeId) -> Vec<View> {
        let mut outputs = Vec::new();
        for &result in self.graph.results(node) {
            let shape = self.shape(result);
            let dtype = self.graph.fact(result).dtype();
            let view = self.new_buffer(dtype, shape, &row_major(shape.len()));
            self.views.insert(result, view.clone());
            outputs.push(view);
        }
        outputs
    }

    /// Copies `source`, which broadcasts, to `target`, and converts its elements if need be.
    pub fn copy(&mut self, source: &View, target: &View) {
        if source.dtype != target.dtype {
            return self.compute("Cast", Function::Copy, &[source], target);
        }
        // The kernel goes through the elements in the order of the target's memory.
        let order = self.order_of(target);
        let source = source.clone().with_rank(0, target.rank()).permute(&order);
        self.emit("Copy", Copy, vec![source], target.permute(&order));
    }

    /// A dense copy with the axes in `order`.
    pub fn copy_of(&mut self, view: &View, dtype: DType, order: &[usize]) -> Result<View> {
        let copy = self.new_buffer(dtype, &view.shape, order);
        self.copy(view, &copy);
        Ok(copy)
    }

    /// Brings a view into the form that a kernel needs, with elements of `dtype`.
    ///
    /// `fit` makes that form, or returns `None` if the strides do not allow it. Then, or if the
    /// type differs, it is tried on a row-major copy, which it must accept.
    pub fn fit_or_copy(
        &mut self,
        view: &View,
        dtype: DType,
        fit: impl Fn(&View) -> Option<View>,
    ) -> Result<View> {
        if view.dtype == dtype
            && let Some(fitting) = fit(view)
        {
            return Ok(fitting);
        }
        let copy = self.copy_of(view, dtype, &row_major(view.rank()))?;
        Ok(fit(&copy).expect("a row-major copy fits every kernel"))
    }

    /// A value in its [stored type](Self::stored_dtype), contiguous along `axis`. It is copied if
    /// need be.
    pub fn contiguous_along(&mut self, value: ValueId, axis: usize) -> Result<View> {
        let view = self.view(value)?;
        let dtype = self.stored_dtype(value);
        if view.dtype == dtype && view.is_contiguous_along(axis) {
            return Ok(view);
        }
        let order = with_innermost(&self.order_of(&view), &[axis]);
        let copy = self.copy_of(&view, dtype, &order)?;
        // Later readers get the copy too, unless the original is wanted where it lies: as a tensor
        // that leaves the segment, or within a concatenation.
        if !self.escapes(value) && !self.draft.is_part(&view) {
            self.views.insert(value, copy.clone());
        }
        Ok(copy)
    }

    /// A value in row-major order with elements of `dtype`. It is copied if need be.
    pub fn row_major_view(&mut self, value: ValueId, dtype: DType) -> Result<View> {
        let view = self.view(value)?;
        self.fit_or_copy(&view, dtype, |view| {
            view.is_row_major().then(|| view.clone())
        })
    }

    /// A value as the interpreter has it: row-major, with its own element type.
    pub fn plain_view(&mut self, value: ValueId) -> Result<View> {
        self.row_major_view(value, self.graph.fact(value).dtype())
    }

    /// `length` contiguous floats, from a view of as many elements or of one.
    pub fn float_vector(&mut self, view: &View, length: &Dim) -> Result<View> {
        let flat = self.fit_or_copy(view, DType::F32, |view| view.merge(&[]))?;
        if flat.shape[0] == *length {
            return Ok(flat);
        }
        let repeated = self.new_buffer(DType::F32, std::slice::from_ref(length), &[0]);
        self.copy(&flat, &repeated);
        Ok(repeated)
    }
}
