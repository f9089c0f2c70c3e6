//! Chooses where results go, and copies what is not laid out as a kernel needs it.

use std::cmp::Reverse;

use tindra_backend::Result;
use tindra_ir::op::resolve_axis;
use tindra_ir::{DType, Dim, Element, Op, ValueId};

use super::draft::Home;
use super::segment::Lowering;
use super::stages::Place;
use super::view::{View, row_major, with_innermost};
use crate::kernels::convert::is_float;
use crate::kernels::copy::Copy;
use crate::kernels::elementwise::Elementwise;
use crate::kernels::formula::Formula;

/// How many concatenations deep a result is written into place.
const DEEPEST_NESTING: usize = 16;

impl Lowering<'_, '_> {
    /// The axes from the outermost in memory to the innermost. One that is broadcast keeps its
    /// place.
    pub fn order_of(&self, view: &View) -> Vec<usize> {
        let mut order = row_major(view.rank());
        let places: Vec<usize> = order
            .iter()
            .copied()
            .filter(|&axis| !view.is_broadcast_along(axis))
            .collect();
        let mut sorted = places.clone();
        sorted.sort_by_cached_key(|&axis| {
            Reverse(
                self.compiler
                    .stages
                    .typical
                    .evaluate(&view.strides[axis])
                    .ok(),
            )
        });
        places
            .into_iter()
            .zip(sorted)
            .for_each(|(place, axis)| order[place] = axis);
        order
    }

    /// A buffer of the arena.
    pub fn fresh(&mut self, dtype: DType, shape: &[Dim], order: &[usize]) -> View {
        self.draft
            .buffer(Home::Arena, dtype, shape, order, self.label())
    }

    /// A constant that the graph does not have.
    pub fn stored<T: Element + bytemuck::NoUninit>(&mut self, elements: &[T]) -> Result<View> {
        let block = self.compiler.constants.packer.store.copy(elements)?;
        Ok(self.draft.buffer(
            Home::Constant(block),
            T::DTYPE,
            &[elements.len().into()],
            &[0],
            "",
        ))
    }

    /// The type in which a computed value is kept.
    pub fn stored_dtype(&self, value: ValueId) -> DType {
        Some(self.graph.fact(value).dtype())
            .filter(|&dtype| !is_float(dtype))
            .unwrap_or(DType::F32)
    }

    /// Room for a value, which this defines: its place in a concatenation if that `suits` the
    /// kernel, and otherwise a buffer of its own with the axes in `order`.
    pub fn allocate(
        &mut self,
        value: ValueId,
        dtype: DType,
        order: &[usize],
        suits: &dyn Fn(&View) -> bool,
    ) -> View {
        self.allocate_nested(value, dtype, order, suits, 0)
    }

    fn allocate_nested(
        &mut self,
        value: ValueId,
        dtype: DType,
        order: &[usize],
        suits: &dyn Fn(&View) -> bool,
        depth: usize,
    ) -> View {
        let view = match self
            .place_in_concat(value, dtype, order, depth)
            .filter(|view| suits(view))
        {
            Some(view) => self.draft.part(view),
            None => self.fresh(dtype, self.shape(value), order),
        };
        self.views.insert(value, view.clone());
        view
    }

    fn place_in_concat(
        &mut self,
        value: ValueId,
        dtype: DType,
        order: &[usize],
        depth: usize,
    ) -> Option<View> {
        let (graph, stages) = (self.graph, self.compiler.stages);
        if !self.compiler.options.optimize() || depth == DEEPEST_NESTING || self.escapes(value) {
            return None;
        }
        let (concat, axis) =
            graph
                .readers(value)
                .iter()
                .find_map(|&reader| match graph.op(reader) {
                    Op::Concat { axis } if stages.place(reader) == Place::Segment(self.level) => {
                        Some((reader, *axis))
                    }
                    _ => None,
                })?;
        let (operands, joined, shape) = (
            graph.operands(concat),
            graph.results(concat)[0],
            self.shape(value),
        );
        // Finding each operand's place afresh is quadratic, and the parts of so long a list are
        // small anyway.
        let position = operands
            .iter()
            .take(64)
            .position(|&operand| operand == value)?;
        let axis = resolve_axis(axis, shape.len()).ok()?;
        let agrees = (0..shape.len()).all(|k| k == axis || shape[k] == self.shape(joined)[k]);
        if !agrees || dtype != self.stored_dtype(joined) {
            return None;
        }
        let whole = self.concat_home(joined, order, depth + 1);
        let start: Dim = operands[..position]
            .iter()
            .map(|&earlier| &self.shape(earlier)[axis])
            .sum();
        Some(whole.slice(axis, &start, &shape[axis]))
    }

    /// The room for a concatenation's result. Whichever operand comes first decides its order.
    pub fn concat_home(&mut self, joined: ValueId, order: &[usize], depth: usize) -> View {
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

    /// Room for a value, as a matrix whose columns are the axes of `order` from `cut` on.
    pub fn allocate_rows(&mut self, value: ValueId, order: &[usize], cut: usize) -> View {
        let as_matrix = |view: &View| view.permute(order).merge(&[cut]);
        if let Some(padded) = self.allocate_padded(value, order) {
            return as_matrix(&padded).expect("only the rows are padded");
        }
        let view = self.allocate(value, self.stored_dtype(value), order, &|view| {
            as_matrix(view).is_some()
        });
        as_matrix(&view).expect("a dense buffer is a matrix")
    }

    /// Rows that are a multiple of 2 KiB apart fight over a few sets of the caches while a product
    /// reads them.
    fn allocate_padded(&mut self, value: ValueId, order: &[usize]) -> Option<View> {
        let (graph, mut shape, &inner) = (self.graph, self.shape(value).to_vec(), order.last()?);
        let columns = shape[inner]
            .size()
            .filter(|&columns| columns > 0 && columns % 512 == 0)?;
        let reads_rows = |&reader: &_| match graph.op(reader) {
            Op::MatMul(_) => inner + 1 == shape.len(),
            Op::Conv(_) => inner == 1,
            op => matches!(op, Op::Binary(_)),
        };
        if self.escapes(value) || !graph.readers(value).iter().all(reads_rows) {
            return None;
        }
        shape[inner] = (columns + 16).into();
        let view = self.fresh(self.stored_dtype(value), &shape, order).slice(
            inner,
            &0.into(),
            &columns.into(),
        );
        self.views.insert(value, view.clone());
        Some(view)
    }

    /// Copies `source`, which broadcasts, to `target`, and converts its elements if need be.
    pub fn copy(&mut self, source: &View, target: &View) {
        let order = self.order_of(target);
        let (source, target) = (
            source.clone().with_rank(0, target.rank()).permute(&order),
            target.permute(&order),
        );
        if source.dtype == target.dtype {
            self.emit("Copy", Copy, vec![source], target);
        } else {
            let kernel = Elementwise::new(Formula::identity(), vec![source.dtype, target.dtype]);
            self.emit("Cast", kernel, vec![source], target);
        }
    }

    /// A dense copy with the axes in `order`.
    pub fn copy_of(&mut self, view: &View, dtype: DType, order: &[usize]) -> Result<View> {
        let copy = self.fresh(dtype, &view.shape, order);
        self.copy(view, &copy);
        Ok(copy)
    }

    /// What `fit` makes of the view with these elements, or else of a row-major copy, which it must
    /// accept.
    pub fn fitted(
        &mut self,
        view: &View,
        dtype: DType,
        fit: impl Fn(&View) -> Option<View>,
    ) -> Result<View> {
        if let Some(fitting) = fit(view).filter(|_| view.dtype == dtype) {
            return Ok(fitting);
        }
        let copy = self.copy_of(view, dtype, &row_major(view.rank()))?;
        Ok(fit(&copy).expect("a row-major copy fits every kernel"))
    }

    /// A value in its [stored type](Self::stored_dtype), contiguous along `axis`. Later readers get
    /// the same copy, if one was made.
    pub fn contiguous_along(&mut self, value: ValueId, axis: usize) -> Result<View> {
        let (view, dtype) = (self.view(value)?, self.stored_dtype(value));
        if view.dtype == dtype && view.is_contiguous_along(axis) {
            return Ok(view);
        }
        let copy = self.copy_of(
            &view,
            dtype,
            &with_innermost(&self.order_of(&view), &[axis]),
        )?;
        if !self.escapes(value) && !self.draft.is_part(&view) {
            self.views.insert(value, copy.clone());
        }
        Ok(copy)
    }

    /// A value as the interpreter has it: row-major, with its own element type.
    pub fn as_written(&mut self, value: ValueId) -> Result<View> {
        let view = self.view(value)?;
        self.fitted(&view, self.graph.fact(value).dtype(), |view| {
            view.is_row_major().then(|| view.clone())
        })
    }
}
