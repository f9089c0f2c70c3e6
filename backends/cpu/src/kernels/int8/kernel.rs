//! The interface between the driver of integer GEMMs and the tiles of an instruction set.

use super::byte_tile::ByteTileRun;
use super::word_tile::WordTileRun;
use crate::kernels::gemm::Tiles;

/// One way to multiply bytes, on one instruction set.
pub struct Int8Kernel {
    pub method: Method,
    /// The time for one step, in any unit that the kernels of a set share.
    pub step_cost: usize,
    /// The multiply-adds in a piece of about 100 µs.
    pub piece_macs: usize,
}

pub enum Method {
    /// The bytes are multiplied as they are.
    Bytes {
        tiles: Tiles<ByteTileRun>,
        /// What turns an unsigned input into what the tiles take, by an exclusive or.
        flip: u8,
        layout: Layout,
    },
    /// They are widened to 16 bits first, which suits any weights and allows Winograd's algorithm.
    Words { tiles: Tiles<WordTileRun> },
}

/// What packing does to the [`Quads`](super::weights::Quads) of a panel.
#[derive(Clone, Copy, PartialEq, Eq)]
// Each processor has only some of them.
#[allow(dead_code)]
pub enum Layout {
    Plain,
    /// The products of this many `steps` are added in 16 bits, where they could saturate. So the
    /// weights are split into a main part that no input can overflow, and a list of leftovers.
    /// Steps that leave any take `heavy_cost` more.
    Budgeted {
        steps: usize,
        heavy_cost: usize,
        /// Whether the main part meets only [narrowed](super::outliers) inputs, and so can hold
        /// twice as much.
        narrows: bool,
    },
    /// Each two steps are zipped, so that a column's eight weights lie together.
    Octets,
}

impl Int8Kernel {
    pub fn tile_rows(&self) -> usize {
        match &self.method {
            Method::Bytes { tiles, .. } => tiles.rows(),
            Method::Words { tiles } => tiles.rows(),
        }
    }

    pub fn layout(&self) -> Layout {
        match self.method {
            Method::Bytes { layout, .. } => layout,
            Method::Words { .. } => Layout::Plain,
        }
    }

    pub fn narrows(&self) -> bool {
        matches!(self.layout(), Layout::Budgeted { narrows: true, .. })
    }

    pub fn widens(&self) -> bool {
        matches!(self.method, Method::Words { .. })
    }
}
