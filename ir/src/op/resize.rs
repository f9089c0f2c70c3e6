//! Resizing. It works on one axis after another, so the geometry here is that of one axis.
//! A *tap* is an element of the input, with its weight in one element of the result.

use super::checks::{
    LARGEST_DESCRIBED_RANK, elements_or_unknown, expect_float, expect_number, expect_shape,
    may_be_vector, of_rank, ranked, required,
};
use super::properties::Schema;
use super::resolve_axes;
use crate::error::{Result, ensure};
use crate::{Bindings, DType, Dim, Fact, Tensor, TensorType};

/// How a position between two elements picks one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// The nearer, or the first at a tie.
    HalfDown,
    /// The nearer, or the second at a tie.
    HalfUp,
    /// The first.
    Down,
    /// The second.
    Up,
}

/// How elements around a position are blended.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Interpolation {
    /// One element is copied.
    Nearest(Rounding),
    /// Two elements, by their distance.
    Linear,
    /// Four elements, by Keys' cubic with this coefficient.
    Cubic(f32),
}

impl Interpolation {
    /// The weight of an element at this distance, for the linear and the cubic kind.
    pub fn weight(self, distance: f64) -> f64 {
        match (self, distance.abs()) {
            (Self::Cubic(a), x @ ..=1.0) => {
                ((f64::from(a) + 2.0) * x - (f64::from(a) + 3.0)) * x * x + 1.0
            }
            (Self::Cubic(a), x @ ..2.0) => (((x - 5.0) * x + 8.0) * x - 4.0) * f64::from(a),
            (_, x) => (1.0 - x).max(0.0),
        }
    }
}

/// Where element `i` of the result lies in the input.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Coordinates {
    /// `(i + 1/2) / scale - 1/2`.
    HalfPixel,
    /// As [`Self::HalfPixel`], centred where the scale gives no whole size.
    HalfPixelSymmetric,
    /// As [`Self::HalfPixel`], but 0 if the result has one element.
    PytorchHalfPixel,
    /// `(i + 1/2) / scale`.
    HalfPixelForNearest,
    /// The first and last elements of both coincide.
    AlignCorners,
    /// `i / scale`.
    Asymmetric,
    /// The first and last lie at the ends of a region, given as fractions. Outside the input lies
    /// this value.
    CropAndResize(f32),
}

/// What the second operand of a resize lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResizeTarget {
    /// `f32` factors; sizes are rounded down.
    Scales,
    /// `i64` sizes.
    Sizes,
    /// `i64` sizes that the result fits within, with one scale for all axes.
    SizesAtMost,
    /// `i64` sizes that the result covers, with one scale for all axes.
    SizesAtLeast,
}

/// A resize.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resize {
    /// What the second operand lists.
    pub target: ResizeTarget,
    /// The axes that it lists them for; all if empty.
    pub axes: Vec<i64>,
    /// How elements are blended.
    pub interpolation: Interpolation,
    /// Where the result's elements lie.
    pub coordinates: Coordinates,
    /// Whether the filter widens when shrinking.
    pub antialias: bool,
    /// Whether taps outside the input are dropped, rather than moved to its edge.
    pub exclude_outside: bool,
}

/// A resize along one axis of known size.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AxisResize {
    /// The axis.
    pub axis: usize,
    /// Its size in the input.
    pub input: usize,
    /// Its size in the result.
    pub output: usize,
    scale: f64,
    region: (f64, f64),
}

/// What is known beforehand of the resize along one axis.
struct NewSize {
    axis: usize,
    size: Dim,
    scale: Option<f64>,
}

/// A position this close to halfway between two elements is a tie that rounding has moved.
const TIE_TOLERANCE: f64 = 1e-6;

/// A scale that is a multiple of `1 / SCALE_STEPS` gives sizes by exact, symbolic arithmetic.
const SCALE_STEPS: f64 = 256.0;

fn scaled(size: &Dim, scale: f64) -> Dim {
    let steps = scale * SCALE_STEPS;
    match size.size() {
        _ if scale.fract() == 0.0 => size * scale as i64,
        _ if steps.fract() == 0.0 => (size * steps as i64).div_floor(&(SCALE_STEPS as i64).into()),
        // In `f32`, as exporters expect: 10 times 0.7 must be 7.
        Some(size) => Dim::from((size as f32 * scale as f32) as i64),
        None => Dim::UNKNOWN,
    }
}

impl Resize {
    pub(super) const SCHEMA: Schema<'static> = Schema::new("Resize", 2..=3);

    /// A resize of all axes, with half-pixel coordinates.
    pub fn new(target: ResizeTarget, interpolation: Interpolation) -> Self {
        let coordinates = Coordinates::HalfPixel;
        Self {
            target,
            axes: Vec::new(),
            interpolation,
            coordinates,
            antialias: false,
            exclude_outside: false,
        }
    }

    /// The type rule.
    pub(super) fn infer(&self, operands: &[&Fact]) -> Result<Fact> {
        let [x, target] = required(operands);
        let region = operands.get(2);
        if !matches!(self.interpolation, Interpolation::Nearest(_)) {
            expect_number(x.dtype())?;
        }
        let wanted = match self.target {
            ResizeTarget::Scales => DType::F32,
            _ => DType::I64,
        };
        ensure!(
            target.dtype() == wanted,
            "{:?} must be {wanted}, not {}",
            self.target,
            target.dtype()
        );
        let is_cropped = matches!(self.coordinates, Coordinates::CropAndResize(_));
        ensure!(
            is_cropped || region.is_none(),
            "only cropping takes a region"
        );

        // Without `axes` the target lists every axis, which gives the rank.
        let implied_rank = match target.shape() {
            Some([length, ..]) if self.axes.is_empty() => length.size(),
            _ => None,
        };
        let implied_rank = implied_rank.map(|rank| rank.min(LARGEST_DESCRIBED_RANK));
        let Some(rank) = x.rank().or(implied_rank) else {
            return Ok(of_rank(x.dtype(), None));
        };
        let mut shape = ranked("the input", x, rank)?;
        let new_sizes = self.new_sizes(&shape, target)?;
        if let Some(region) = region {
            expect_float(region.dtype())?;
            expect_shape("the region", region, &[(2 * new_sizes.len()).into()])?;
        }
        for NewSize { axis, size, .. } in new_sizes {
            ensure!(
                !shape[axis].is(0) || size.size().is_none_or(|size| size == 0),
                "cannot enlarge an empty axis"
            );
            shape[axis] = size;
        }
        Ok(TensorType::new(x.dtype(), shape).into())
    }

    /// The new size of each listed axis.
    fn new_sizes(&self, shape: &[Dim], target: &Fact) -> Result<Vec<NewSize>> {
        let axes = if self.axes.is_empty() {
            (0..shape.len()).collect()
        } else {
            resolve_axes(&self.axes, shape.len())?
        };
        ensure!(
            may_be_vector(target, axes.len()),
            "{} axes are resized, but their scales or sizes are {}",
            axes.len(),
            target.ty()
        );
        match self.target {
            ResizeTarget::Scales => by_scales(shape, &axes, target),
            ResizeTarget::Sizes => by_sizes(shape, &axes, target),
            ResizeTarget::SizesAtMost => Ok(with_one_scale(
                shape,
                by_sizes(shape, &axes, target)?,
                f64::min,
            )),
            ResizeTarget::SizesAtLeast => Ok(with_one_scale(
                shape,
                by_sizes(shape, &axes, target)?,
                f64::max,
            )),
        }
    }

    /// The axes that change, for operands that have passed the type rule. Fails if the scales or
    /// sizes do not suit the shape.
    pub fn resolve(
        &self,
        shape: &[usize],
        target: &Tensor,
        region: Option<&Tensor>,
    ) -> Result<Vec<AxisResize>> {
        let dims: Vec<Dim> = shape.iter().map(|&size| size.into()).collect();
        let new_sizes = self.new_sizes(&dims, &target.clone().into())?;
        // The region lists the start along each axis, and then the end along each.
        let bounds = match region {
            Some(region) => region.to_floats()?,
            None => Vec::new(),
        };
        let mut changed = Vec::new();
        for (k, NewSize { axis, size, scale }) in new_sizes.iter().enumerate() {
            let region = match (bounds.get(k), bounds.get(k + new_sizes.len())) {
                (Some(&from), Some(&to)) => (from, to),
                _ => (0.0, 1.0),
            };
            let input = shape[*axis];
            let output = Bindings::new().size(size)?;
            let scale = scale.unwrap_or(1.0);
            if input != output || scale != 1.0 || region != (0.0, 1.0) {
                changed.push(AxisResize {
                    axis: *axis,
                    input,
                    output,
                    scale,
                    region,
                });
            }
        }
        Ok(changed)
    }

    /// Where an index of the result lies in the input. `round` sets the precision of the steps,
    /// which are ONNX Runtime's.
    fn position(&self, along: &AxisResize, index: usize, round: fn(f64) -> f64) -> f64 {
        let i = index as f64;
        let last_in = along.input as f64 - 1.0;
        let last_out = along.output as f64 - 1.0;
        let shrunk = |x: f64| round(x / round(along.scale));
        let (from, to) = along.region;
        round(match self.coordinates {
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if along.output == 1 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => shrunk(i + 0.5) - 0.5,
            Coordinates::HalfPixelSymmetric => {
                let input = along.input as f64;
                let covered = round(along.output as f64 / round(round(along.scale) * input));
                let offset = round(input / 2.0 * round(1.0 - covered));
                offset + (i + 0.5) / round(along.scale) - 0.5
            }
            Coordinates::HalfPixelForNearest => shrunk(i + 0.5),
            Coordinates::AlignCorners => i * last_in / last_out,
            Coordinates::Asymmetric => shrunk(i),
            Coordinates::CropAndResize(_) if along.output == 1 => round(from + to) / 2.0 * last_in,
            Coordinates::CropAndResize(_) => {
                let span = round(round(i * round(to - from)) * last_in);
                round(from * last_in) + round(span / last_out)
            }
        })
    }

    /// The input's indices and their weights, for one index of the result. `None` outside a cropped
    /// input.
    pub fn taps(&self, along: &AxisResize, index: usize) -> Option<Vec<(usize, f64)>> {
        let last = along.input.checked_sub(1)? as f64;
        // Which element is nearest turns on the last bit, and models were trained with `f32` there.
        let single = self.position(along, index, |x| f64::from(x as f32));
        if matches!(self.coordinates, Coordinates::CropAndResize(_))
            && !(0.0..=last).contains(&single)
        {
            return None;
        }
        let radius = match self.interpolation {
            Interpolation::Linear => 1.0,
            Interpolation::Cubic(_) => 2.0,
            Interpolation::Nearest(rounding) => {
                let nearest = match rounding {
                    Rounding::HalfDown => (single - 0.5 - TIE_TOLERANCE).ceil(),
                    Rounding::HalfUp => (single + 0.5 + TIE_TOLERANCE).floor(),
                    Rounding::Down => single.floor(),
                    Rounding::Up => single.ceil(),
                };
                return Some(vec![(nearest.clamp(0.0, last) as usize, 1.0)]);
            }
        };
        let x = self.position(along, index, |x| x);
        // Antialiasing widens the filter by as much as the axis shrinks.
        let stretch = if self.antialias {
            along.scale.min(1.0)
        } else {
            1.0
        };
        let first_tap = (x - radius / stretch).ceil() as i64;
        let last_tap = (x + radius / stretch).floor() as i64;
        let mut taps = Vec::new();
        for tap in (first_tap..=last_tap).map(|tap| tap as f64) {
            if self.exclude_outside && !(0.0..=last).contains(&tap) {
                continue;
            }
            let weight = self.interpolation.weight((tap - x) * stretch);
            if weight != 0.0 {
                taps.push((tap.clamp(0.0, last) as usize, weight));
            }
        }
        let total: f64 = taps.iter().map(|(_, weight)| weight).sum();
        for (_, weight) in &mut taps {
            *weight /= total;
        }
        Some(taps)
    }
}

fn by_scales(shape: &[Dim], axes: &[usize], target: &Fact) -> Result<Vec<NewSize>> {
    let scales = target.tensor().map(Tensor::to_floats).transpose()?;
    ensure!(
        scales.iter().flatten().all(|s| *s > 0.0 && s.is_finite()),
        "scales {target:?} must be positive"
    );
    let along = |(k, &axis): (usize, &usize)| {
        let scale = scales.as_ref().map(|scales| scales[k]);
        let size = scale.map_or(Dim::UNKNOWN, |scale| scaled(&shape[axis], scale));
        NewSize { axis, size, scale }
    };
    Ok(axes.iter().enumerate().map(along).collect())
}

fn by_sizes(shape: &[Dim], axes: &[usize], target: &Fact) -> Result<Vec<NewSize>> {
    let sizes = elements_or_unknown(target, axes.len());
    ensure!(
        !sizes.iter().any(|size| size.is_below(&0.into())),
        "sizes {sizes:?} must not be negative"
    );
    let along = |(&axis, size): (&usize, Dim)| {
        let scale = match (size.size(), shape[axis].size()) {
            (Some(new), Some(old)) => Some(new as f64 / old as f64),
            _ => None,
        };
        NewSize { axis, size, scale }
    };
    Ok(axes.iter().zip(sizes).map(along).collect())
}

/// Keeps the aspect ratio: every axis gets the one scale that `choose` picks among theirs.
fn with_one_scale(
    shape: &[Dim],
    mut sizes: Vec<NewSize>,
    choose: fn(f64, f64) -> f64,
) -> Vec<NewSize> {
    let scales = sizes.iter().map(|new| new.scale);
    let scale = scales.reduce(|a, b| Some(choose(a?, b?))).flatten();
    for new in &mut sizes {
        new.scale = scale;
        new.size = match (scale, shape[new.axis].size()) {
            (Some(scale), Some(old)) => Dim::from((scale * old as f64 + 0.5) as i64),
            _ => Dim::UNKNOWN,
        };
    }
    sizes
}
