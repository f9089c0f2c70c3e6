//! The operators that only the private domain has, which Tindra's own exports use.

use tindra_ir::Op;
use tindra_ir::op::{CacheOp, CachedAttention, FeatureOp, MapOp};

use super::ml::trees;
use super::{Operator, many, one};
use crate::import::Node;

pub const TABLE: &[Operator] = &[
    many(
        "CacheAttend",
        "is_causal nan_to_zero scale softcap window",
        |n| {
            let mut attention = CachedAttention::new(n.required("scale", Node::float));
            attention.nan_to_zero = n.flag("nan_to_zero", false);
            attention.is_causal = n.flag("is_causal", false);
            attention.window = n.count("window").filter(|&size| size > 0);
            attention.softcap = n.float("softcap").filter(|&cap| cap != 0.0);
            Ok(n.node(Op::Cache(CacheOp::Attend(attention)), &n.inputs()))
        },
    ),
    one("CoupleProbabilities", "", |n| {
        n.pass(Op::Feature(FeatureOp::Couple))
    }),
    many("MapEntries", "", |n| {
        Ok(n.first_input().results(Op::Map(MapOp::Entries)))
    }),
    // Unlike that of `ai.onnx.ml`, it gives the type that it takes.
    one(
        "TreeEnsembleRegressor",
        trees::REGRESSOR_ATTRIBUTES,
        trees::regress,
    ),
    one("CacheRead", "", |n| n.pass(Op::Cache(CacheOp::Read))),
    one("CacheWrite", "", |n| n.pass(Op::Cache(CacheOp::Write))),
];
