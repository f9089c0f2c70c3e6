//! A value as a strided window onto a buffer, with symbolic sizes.

use tindra_ir::{DType, Dim};

/// A buffer of a segment, or a part of one that has a writer of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionId(pub usize);

/// Where a tensor's elements lie. Counted in elements, number `[i, j]` is at
/// `offset + i * strides[0] + j * strides[1]`. The stride of an axis of size 1 means nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub region: RegionId,
    /// As stored. A 16-bit float that a kernel computed is kept as `f32`.
    pub dtype: DType,
    pub offset: Dim,
    pub shape: Vec<Dim>,
    pub strides: Vec<Dim>,
}

/// The axes from the outermost to the innermost, as ONNX lays them out.
pub fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

/// `order`, with `axes` moved to its inner end.
pub fn with_innermost(order: &[usize], axes: &[usize]) -> Vec<usize> {
    let others = order.iter().filter(|axis| !axes.contains(axis));
    others.chain(axes).copied().collect()
}

/// Where `axis` stands in `order`.
pub fn position_in(order: &[usize], axis: usize) -> usize {
    order
        .iter()
        .position(|&other| other == axis)
        .expect("an order lists every axis")
}

/// Neighbouring axes that step through memory as one axis would.
struct MergedAxis {
    size: Dim,
    stride: Dim,
}

impl View {
    /// A whole buffer, with the axes in `order` from the outermost to the innermost.
    pub fn dense(region: RegionId, dtype: DType, shape: &[Dim], order: &[usize]) -> Self {
        let mut strides = vec![Dim::from(1); shape.len()];
        for pair in order.windows(2).rev() {
            let outer = pair[0];
            let inner = pair[1];
            strides[outer] = &strides[inner] * &shape[inner];
        }
        Self {
            region,
            dtype,
            offset: 0.into(),
            shape: shape.to_vec(),
            strides,
        }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> Dim {
        self.shape.iter().product()
    }

    /// The offset, the sizes and the strides, in the order in which a kernel is handed them.
    pub fn numbers(&self) -> impl Iterator<Item = &Dim> {
        std::iter::once(&self.offset)
            .chain(&self.shape)
            .chain(&self.strides)
    }

    pub fn is_contiguous_along(&self, axis: usize) -> bool {
        self.strides[axis].is(1) || self.shape[axis].is(1)
    }

    /// Whether every index along `axis` gives the same elements.
    pub fn is_broadcast_along(&self, axis: usize) -> bool {
        self.strides[axis].is(0) || self.shape[axis].is(1)
    }

    /// Whether it has these strides, along all axes where the stride matters.
    pub fn has_strides(&self, strides: &[Dim]) -> bool {
        (0..self.rank()).all(|axis| self.shape[axis].is(1) || self.strides[axis] == strides[axis])
    }

    /// Whether the elements follow each other in row-major order.
    pub fn is_row_major(&self) -> bool {
        self.reshape(&[self.count()])
            .is_some_and(|flat| flat.is_contiguous_along(0))
    }

    /// Axis `i` of the result is axis `axes[i]`. An axis that is not listed stays at index 0.
    pub fn permute(&self, axes: &[usize]) -> Self {
        let pick = |list: &[Dim]| axes.iter().map(|&axis| list[axis].clone()).collect();
        Self {
            shape: pick(&self.shape),
            strides: pick(&self.strides),
            offset: self.offset.clone(),
            ..*self
        }
    }

    /// A view of rank 0.
    pub fn first_element(&self) -> Self {
        self.permute(&[])
    }

    /// With axes of size 1 inserted at `axis`, up to this rank.
    pub fn with_rank(mut self, axis: usize, rank: usize) -> Self {
        while self.rank() < rank {
            self.shape.insert(axis, 1.into());
            self.strides.insert(axis, 0.into());
        }
        self
    }

    /// The `count` indices from `start` on along one axis.
    pub fn slice(mut self, axis: usize, start: &Dim, count: &Dim) -> Self {
        self.offset = &self.offset + start * &self.strides[axis];
        self.shape[axis] = count.clone();
        self
    }

    /// The same elements, in row-major order, under a shape that has as many. `None` if strides
    /// cannot express that, because a new axis would span a gap between two old ones.
    pub fn reshape(&self, shape: &[Dim]) -> Option<Self> {
        // From the innermost on, the new axes split each merged axis until they have covered it.
        let merged = self.merged_axes();
        let last = merged.len() - 1;
        let mut current = 0;
        let mut covered = Dim::from(1);
        let mut strides = vec![Dim::from(1); shape.len()];
        for (size, stride) in shape.iter().zip(&mut strides).rev() {
            *stride = &merged[current].stride * &covered;
            covered = covered * size;
            if current < last && covered == merged[current].size {
                current += 1;
                covered = 1.into();
            }
        }
        // No new axis ended where this merged axis ends.
        if current < last {
            return None;
        }
        Some(Self {
            shape: shape.to_vec(),
            strides,
            offset: self.offset.clone(),
            ..*self
        })
    }

    /// The view with as few axes as its strides allow, but at least one, from the innermost on.
    fn merged_axes(&self) -> Vec<MergedAxis> {
        let mut merged = Vec::<MergedAxis>::new();
        for (size, stride) in self.shape.iter().zip(&self.strides).rev() {
            if size.is(1) {
                continue;
            }
            match merged.last_mut() {
                Some(inner) if &inner.size * &inner.stride == *stride => {
                    inner.size = &inner.size * size;
                }
                _ => merged.push(MergedAxis {
                    size: size.clone(),
                    stride: stride.clone(),
                }),
            }
        }
        // With one element or none, any strides will do.
        if merged.is_empty() || self.shape.iter().any(|size| size.is(0)) {
            return vec![MergedAxis {
                size: 1.into(),
                stride: 1.into(),
            }];
        }
        merged
    }

    /// Merges the axes between each two `cuts` into one. So `[2]` makes `[a, b, c, d]` the matrix
    /// `[a * b, c * d]`, and no cuts make a vector.
    ///
    /// `None` if strides cannot express that, or if the last axis would not be contiguous.
    pub fn merge(&self, cuts: &[usize]) -> Option<Self> {
        let bounds: Vec<usize> = [&[0], cuts, &[self.rank()]].concat();
        let shape: Vec<Dim> = bounds
            .windows(2)
            .map(|pair| self.shape[pair[0]..pair[1]].iter().product())
            .collect();
        let merged = self.reshape(&shape)?;
        merged
            .is_contiguous_along(merged.rank() - 1)
            .then_some(merged)
    }

    /// A matrix with contiguous rows, whose columns are the last axis.
    pub fn as_rows(&self) -> Option<Self> {
        self.merge(&[self.rank().saturating_sub(1)])
    }
}
