//! The operators of classical models, apart from their trees.

use std::fmt;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::checks::{ranked, tensor_type, unify};
use super::properties::Schema;
use crate::error::{Result, ensure, invalid};
use crate::{DType, Dim, Fact, Map, Tensor, TensorType, Type};

/// An operator that turns categories into numbers, or scores into probabilities.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum FeatureOp {
    /// `(x)`: the position of each element among some keys, as `i64`.
    Lookup(Lookup),
    /// `(ids)`: how often each n-gram occurs in each row of `i64[rows, length]`, as `f32`.
    CountNgrams(Ngrams),
    /// `(x)`: the 32-bit MurmurHash3 of each element's bytes, as `u32`.
    Hash {
        /// The seed.
        seed: u32,
    },
    /// `(pairs)`: each class's probability, from `f32[rows, classes, classes]`, which holds those
    /// of one class against another. It iterates as libsvm does, by Wu, Lin and Weng's second
    /// method.
    Couple,
}

/// An operator on [maps](Map).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum MapOp {
    /// `(values)`: a list of maps with these keys, one for each row of `[rows, keys]`.
    Zip(Tensor),
    /// `(map)`: gives the keys and the values of one map, as vectors.
    Entries,
}

/// A list of keys, indexed for searching. An element that is not among them has the position just
/// after the last. Of equal keys the first counts. NaN equals NaN, and -0 equals 0.
#[derive(Clone)]
pub struct Lookup(Arc<Index>);

struct Index {
    keys: Tensor,
    strings: HashMap<Box<str>, usize>,
    /// By an integer's bits, or by those of a float as an `f64`.
    numbers: HashMap<u64, usize>,
}

fn float_bits(x: f64) -> u64 {
    if x.is_nan() {
        u64::MAX
    } else {
        (x + 0.0).to_bits()
    }
}

impl Lookup {
    /// Fails unless the keys are a vector of strings, `i64`, `f32` or `f64` that is not empty.
    pub fn new(keys: Tensor) -> Result<Self> {
        ensure!(
            matches!(keys.shape(), [1..=usize::MAX]),
            "there must be a list of keys"
        );
        let (mut strings, mut numbers) = (HashMap::new(), HashMap::new());
        let mut add = |(position, bits)| _ = numbers.entry(bits).or_insert(position);
        match keys.dtype() {
            DType::String => {
                for (position, key) in keys.strings()?.enumerate() {
                    strings.entry(key.into()).or_insert(position);
                }
            }
            DType::I64 => keys
                .to_ints()?
                .into_iter()
                .map(i64::cast_unsigned)
                .enumerate()
                .for_each(&mut add),
            DType::F32 | DType::F64 => keys
                .to_floats()?
                .into_iter()
                .map(float_bits)
                .enumerate()
                .for_each(&mut add),
            other => return Err(invalid!("keys cannot be {other}")),
        }
        Ok(Self(Arc::new(Index {
            keys,
            strings,
            numbers,
        })))
    }

    /// The keys.
    pub fn keys(&self) -> &Tensor {
        &self.0.keys
    }

    /// The position of a string.
    pub fn find_string(&self, x: &str) -> usize {
        self.or_end(self.0.strings.get(x))
    }

    /// The position of an integer, if the keys are integers.
    #[inline]
    pub fn find_int(&self, x: i64) -> usize {
        self.or_end(self.0.numbers.get(&x.cast_unsigned()))
    }

    /// The position of a float, if the keys are floats.
    #[inline]
    pub fn find_float(&self, x: f64) -> usize {
        self.or_end(self.0.numbers.get(&float_bits(x)))
    }

    #[inline]
    fn or_end(&self, position: Option<&usize>) -> usize {
        position.copied().unwrap_or_else(|| self.0.keys.len())
    }
}

impl PartialEq for Lookup {
    fn eq(&self, other: &Self) -> bool {
        self.keys() == other.keys()
    }
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lookup").field("keys", self.keys()).finish()
    }
}

/// N-grams, each with the column of the result in which it is counted.
///
/// An n-gram also occurs where its items are evenly spaced, with up to so many others skipped
/// between each two.
#[derive(Clone, PartialEq)]
pub struct Ngrams(Arc<Trie>);

#[derive(PartialEq)]
struct Trie {
    grams: Vec<(Vec<i64>, usize)>,
    columns: usize,
    max_skip_count: usize,
    /// From a node and an item to the next node. The root is 0.
    edges: HashMap<(usize, i64), usize>,
    /// By node, the column of the n-gram that ends there.
    ends: Vec<Option<usize>>,
}

impl Ngrams {
    /// Fails if an n-gram is empty or is listed twice, or if its column is not among the `columns`.
    pub fn new(
        grams: Vec<(Vec<i64>, usize)>,
        columns: usize,
        max_skip_count: usize,
    ) -> Result<Self> {
        ensure!(
            i32::try_from(columns).is_ok(),
            "{columns} columns are too many"
        );
        let (mut edges, mut ends) = (HashMap::new(), vec![None]);
        for (items, column) in &grams {
            let mut node = 0;
            for &item in items {
                node = *edges.entry((node, item)).or_insert_with(|| {
                    ends.push(None);
                    ends.len() - 1
                });
            }
            ensure!(*column < columns, "there is no column {column}");
            let is_new = node > 0 && ends[node].replace(*column).is_none();
            ensure!(
                is_new,
                "the n-gram of column {column} is empty, or is listed twice"
            );
        }
        Ok(Self(Arc::new(Trie {
            grams,
            columns,
            max_skip_count,
            edges,
            ends,
        })))
    }

    /// The items and the column of each.
    pub fn grams(&self) -> &[(Vec<i64>, usize)] {
        &self.0.grams
    }

    /// The size of the result's last axis.
    pub fn columns(&self) -> usize {
        self.0.columns
    }

    /// The most items that may lie between two of an n-gram.
    pub fn max_skip_count(&self) -> usize {
        self.0.max_skip_count
    }

    /// The column of the first item, of the first two, and so on, for as long as some n-gram starts
    /// like that.
    pub fn prefixes(
        &self,
        items: impl Iterator<Item = i64>,
    ) -> impl Iterator<Item = Option<usize>> {
        items.scan(0, |node, item| {
            *node = *self.0.edges.get(&(*node, item))?;
            Some(self.0.ends[*node])
        })
    }
}

impl fmt::Debug for Ngrams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ngrams")
            .field("count", &self.grams().len())
            .field("max_skip_count", &self.max_skip_count())
            .finish_non_exhaustive()
    }
}

impl FeatureOp {
    pub(super) fn schema(&self) -> Schema<'static> {
        let name = match self {
            Self::Lookup(_) => "Lookup",
            Self::CountNgrams(_) => "CountNgrams",
            Self::Hash { .. } => "MurmurHash3",
            Self::Couple => "CoupleProbabilities",
        };
        Schema::new(name, 1..=1)
    }

    pub(super) fn infer(&self, x: &Fact) -> Result<Fact> {
        let expect = |wanted: DType| {
            ensure!(x.dtype() == wanted, "expected {wanted}, but got {}", x.ty());
            Ok(())
        };
        let ty = match self {
            Self::Lookup(lookup) => {
                expect(lookup.keys().dtype())?;
                tensor_type(DType::I64, x.shape())
            }
            Self::CountNgrams(ngrams) => {
                expect(DType::I64)?;
                let rows = ranked("the ids", x, 2)?[0].clone();
                TensorType::new(DType::F32, [rows, ngrams.columns().into()])
            }
            Self::Hash { .. } => {
                ensure!(x.dtype().bits() >= 32, "{} cannot be hashed", x.dtype());
                tensor_type(DType::U32, x.shape())
            }
            Self::Couple => {
                expect(DType::F32)?;
                let shape = ranked("the pairs", x, 3)?;
                let classes = unify("the numbers of classes", &shape[1], &shape[2])?;
                TensorType::new(DType::F32, [shape[0].clone(), classes])
            }
        };
        Ok(ty.into())
    }
}

impl MapOp {
    pub(super) fn schema(&self) -> Schema<'static> {
        match self {
            Self::Zip(_) => Schema::new("ZipMap", 1..=1).taking_any_value(),
            Self::Entries => Schema::new("MapEntries", 1..=1).taking_any_value(),
        }
    }

    pub(super) fn infer(&self, x: &Fact) -> Result<Vec<Fact>> {
        match (self, x.ty()) {
            (Self::Zip(keys), Type::Tensor(_)) => {
                let empty = Map::new(keys.clone(), Tensor::zeros(x.dtype(), &[0, keys.len()])?)?;
                let shape = ranked("the values", x, 2)?;
                unify(
                    "the numbers of keys and values",
                    &keys.len().into(),
                    &shape[1],
                )?;
                Ok(vec![empty.ty().into()])
            }
            (Self::Entries, &Type::Map(key, value)) => {
                let vector = |dtype| TensorType::new(dtype, [Dim::UNKNOWN]).into();
                Ok(vec![vector(key), vector(value)])
            }
            (_, other) => Err(invalid!("it cannot take {other}")),
        }
    }
}
