//! A little host memory that stays registered with the NICs. A put or get goes through it when
//! registering the application's buffer would cost more than copying it, or has failed.

use super::pages::Pages;

const UNIT: usize = 4096;
const SIZE: usize = UNIT * u128::BITS as usize;
/// The longest piece, so that several are under way.
pub const MAX_PIECE: usize = SIZE / 8;

/// A piece that is out. It stays valid for as long as the pool lives.
pub struct Bounced {
    pub address: u64,
    units: u128,
}

#[derive(Default)]
pub struct Bounce {
    pages: Option<Pages>,
    /// A bit for each unit that is out.
    taken: u128,
}

impl Bounce {
    /// Its first byte and its length. It is allocated at the first call.
    pub fn range(&mut self) -> Option<(u64, u64)> {
        if self.pages.is_none() {
            self.pages = Pages::new(SIZE).ok();
        }
        Some((self.pages.as_ref()?.address, SIZE as u64))
    }

    /// Room for 1 to `MAX_PIECE` bytes, if there is any.
    pub fn take(&mut self, length: usize) -> Option<Bounced> {
        let count = length.div_ceil(UNIT) as u32;
        let run = (1_u128 << count) - 1;
        let first = (self.taken.trailing_ones()..=u128::BITS - count)
            .find(|first| self.taken & run << first == 0)?;
        let address = self.pages.as_ref()?.address + u64::from(first) * UNIT as u64;
        self.taken |= run << first;
        Some(Bounced {
            address,
            units: run << first,
        })
    }

    pub fn give_back(&mut self, piece: Option<Bounced>) {
        self.taken &= !piece.map_or(0, |piece| piece.units);
    }
}
