//! A value as a strided window onto a buffer, with symbolic sizes.

use tindra_ir::{DType, Dim};

/// A buffer of a segment, or a part of one that has a writer of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionId(pub usize);

/// Offset and strides count elements. The stride of an axis of size 1 means nothing.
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
    order
        .iter()
        .filter(|axis| !axes.contains(axis))
        .chain(axes)
        .copied()
        .collect()
}

impl View {
    /// A whole buffer, with the axes in `order` from the outermost to the innermost.
    pub fn dense(region: RegionId, dtype: DType, shape: &[Dim], order: &[usize]) -> Self {
        let mut strides = vec![Dim::from(1); shape.len()];
        for pair in order.windows(2).rev() {
            strides[pair[0]] = &strides[pair[1]] * &shape[pair[1]];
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

    pub fn count(&self) -> Dim {
        self.shape.iter().product()
    }

    pub fn is_contiguous_along(&self, axis: usize) -> bool {
        self.strides[axis].is(1) || self.shape[axis].is(1)
    }

    pub fn is_broadcast_along(&self, axis: usize) -> bool {
        self.strides[axis].is(0) || self.shape[axis].is(1)
    }

    /// Whether the elements follow each other in row-major order.
    pub fn is_row_major(&self) -> bool {
        self.reshape(&[self.count()])
            .is_some_and(|flat| flat.is_contiguous_along(0))
    }

    /// Axis `i` of the result is axis `axes[i]`.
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

    pub fn slice(mut self, axis: usize, start: &Dim, count: &Dim) -> Self {
        self.offset = &self.offset + start * &self.strides[axis];
        self.shape[axis] = count.clone();
        self
    }

    /// The same elements in row-major order under a shape with as many, if strides can express
    /// that.
    pub fn reshape(&self, shape: &[Dim]) -> Option<Self> {
        // Stretches of axes that step through memory as one, as `(size, stride)` from the innermost
        // on.
        let mut runs: Vec<(Dim, Dim)> = Vec::new();
        for (size, stride) in self
            .shape
            .iter()
            .zip(&self.strides)
            .rev()
            .filter(|(size, _)| !size.is(1))
        {
            match runs.last_mut() {
                Some((length, step)) if &*length * &*step == *stride => *length = &*length * size,
                _ => runs.push((size.clone(), stride.clone())),
            }
        }
        if runs.is_empty() || self.shape.iter().any(|size| size.is(0)) {
            runs = vec![(1.into(), 1.into())];
        }
        let (mut strides, mut run, mut covered) =
            (vec![Dim::from(1); shape.len()], 0, Dim::from(1));
        for (size, stride) in shape.iter().zip(&mut strides).rev() {
            *stride = &runs[run].1 * &covered;
            covered = covered * size;
            if run + 1 < runs.len() && covered == runs[run].0 {
                (run, covered) = (run + 1, 1.into());
            }
        }
        (run + 1 == runs.len()).then(|| Self {
            shape: shape.to_vec(),
            strides,
            offset: self.offset.clone(),
            ..*self
        })
    }

    /// One axis for each stretch of axes between the `cuts`, if strides can express that with the
    /// last contiguous.
    pub fn merge(&self, cuts: &[usize]) -> Option<Self> {
        let bounds: Vec<usize> = [&[0], cuts, &[self.rank()]].concat();
        let shape: Vec<Dim> = bounds
            .windows(2)
            .map(|pair| self.shape[pair[0]..pair[1]].iter().product())
            .collect();
        self.reshape(&shape)
            .filter(|merged| merged.is_contiguous_along(cuts.len()))
    }

    /// A matrix whose columns are the last axis.
    pub fn as_rows(&self) -> Option<Self> {
        self.merge(&[self.rank().saturating_sub(1)])
    }
}
