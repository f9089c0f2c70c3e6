//! Operands at the edge of what an operator takes.

use tindra_backend::{Result, Run};
use tindra_ir::op::{Distribution, Random, RoiMode, RoiPool};
use tindra_ir::{Bindings, DType, Op, Tensor};

#[test]
fn pooling_a_region_of_an_empty_image_does_not_walk_its_other_axis() -> Result<()> {
    let image = Tensor::zeros(DType::F32, &[1, 1, 0, usize::MAX >> 8])?;
    let region = Tensor::from_vec(&[1, 4], vec![0.0f32, 0.0, 1e15, 0.0])?;
    let operands = [image, region, Tensor::vector(vec![0i64])].map(Into::into);
    let op = Op::RoiPool(RoiPool::new(RoiMode::Max, [1, 1], 1.0));
    let results =
        tindra_interpreter::evaluate(&op, &operands, &Bindings::new(), 1024, &Run::default())?;
    assert_eq!(results[0].tensor()?.as_slice::<f32>()?, [0.0]);
    Ok(())
}

#[test]
fn a_seed_gives_the_same_numbers_in_every_release() -> Result<()> {
    let op = Op::Random(Random::new(Distribution::Uniform, DType::F64, Some(7.0)));
    let shape = [Tensor::vector(vec![2i64]).into()];
    for expected in [
        [0.6625110829106233, 0.6982825369830516],
        [0.7097094122840472, 0.15394715790922142],
    ] {
        let results =
            tindra_interpreter::evaluate(&op, &shape, &Bindings::new(), 1024, &Run::default())?;
        assert_eq!(results[0].tensor()?.as_slice::<f64>()?, expected);
    }
    Ok(())
}
