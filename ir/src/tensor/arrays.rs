//! Conversions to and from `ndarray`.

use ndarray::{Array, ArrayD, ArrayView, ArrayViewD, Dimension, ShapeError};

use super::{Element, Tensor};
use crate::Value;
use crate::error::{Error, Result};

/// Takes over the array's memory if it is in row-major order, and otherwise copies it into that
/// order.
impl<T: Element, D: Dimension> From<Array<T, D>> for Tensor {
    fn from(array: Array<T, D>) -> Self {
        if !array.is_standard_layout() {
            return array.view().into();
        }
        let shape = array.shape().into();
        let length = array.len();
        // An array that was sliced in place still owns the elements around it.
        let (mut elements, start) = array.into_raw_vec_and_offset();
        elements.drain(..start.unwrap_or(0));
        elements.truncate(length);
        Self {
            shape,
            ..Self::vector(elements)
        }
    }
}

/// Copies the elements, in row-major order whatever the strides.
impl<T: Element, D: Dimension> From<ArrayView<'_, T, D>> for Tensor {
    fn from(view: ArrayView<'_, T, D>) -> Self {
        view.as_standard_layout().into_owned().into()
    }
}

impl<T: Element, D: Dimension> From<Array<T, D>> for Value {
    fn from(array: Array<T, D>) -> Self {
        Self::Tensor(array.into())
    }
}

impl<T: Element, D: Dimension> From<ArrayView<'_, T, D>> for Value {
    fn from(view: ArrayView<'_, T, D>) -> Self {
        Self::Tensor(view.into())
    }
}

impl Tensor {
    /// The elements as a view, if they are of type `T`. This needs the feature `ndarray`.
    ///
    /// ```
    /// let matrix = ndarray::array![[1, 2], [3, 4]];
    /// let tensor = tindra_ir::Tensor::from(matrix.t());
    /// assert_eq!(tensor.as_array::<i32>()?[[0, 1]], 3);
    /// # Ok::<(), tindra_ir::Error>(())
    /// ```
    pub fn as_array<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayView::from_shape(self.shape(), self.as_slice()?).map_err(too_large)
    }

    /// As [`Self::into_vec`], with the shape. This needs the feature `ndarray`.
    pub fn into_array<T: Element>(self) -> Result<ArrayD<T>> {
        let shape = self.shape().to_vec();
        Array::from_shape_vec(shape, self.into_vec()?).map_err(too_large)
    }
}

fn too_large(error: ShapeError) -> Error {
    Error::TooLarge(format!("ndarray cannot hold the tensor: {error}"))
}

#[cfg(test)]
mod tests {
    use ndarray::{Array3, Axis, Slice};

    use super::*;

    fn counting() -> Array3<i32> {
        Array3::from_shape_vec((4, 3, 2), (0..24).collect()).unwrap()
    }

    #[test]
    fn every_layout_keeps_each_element_at_its_index() {
        let arrays = [
            counting(),
            counting().permuted_axes([2, 0, 1]),
            counting().reversed_axes(),
            counting().slice_axis_move(Axis(0), Slice::from(1..3)),
            counting().slice_axis_move(Axis(1), Slice::new(0, None, -2)),
            counting().slice_axis_move(Axis(0), Slice::from(2..2)),
        ];
        for array in arrays {
            let in_order = Vec::from_iter(array.iter().copied());
            let expected = Tensor::from_slice(array.shape(), &in_order).unwrap();
            assert_eq!(expected.as_array::<i32>().unwrap(), array.view().into_dyn());
            assert_eq!(Tensor::from(array.view()), expected);
            assert_eq!(Tensor::from(array), expected);
        }
    }

    #[test]
    fn a_plain_array_goes_in_and_out_without_a_copy() {
        let array = counting();
        let address = array.as_ptr();
        let back = Tensor::from(array).into_array::<i32>().unwrap();
        assert_eq!(back.as_ptr(), address);
    }
}
