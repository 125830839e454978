//! First-in, first-out lists of numbered entries. The links lie in a table beside the entries, so an
//! entry can be in as many lists as there are tables.

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Link {
    previous: u32,
    next: u32,
}

impl Link {
    #[inline]
    pub fn next(&self) -> Option<usize> {
        present(self.next)
    }
}

#[inline]
fn present(number: u32) -> Option<usize> {
    (number != NONE).then_some(number as usize)
}

#[derive(Clone, Copy)]
pub struct List {
    head: u32,
    tail: u32,
}

impl List {
    pub const EMPTY: Self = Self {
        head: NONE,
        tail: NONE,
    };

    #[inline]
    pub fn head(&self) -> Option<usize> {
        present(self.head)
    }

    #[inline]
    pub fn iter(self, links: &[Link]) -> impl Iterator<Item = usize> + Clone {
        std::iter::successors(self.head(), |&number| links[number].next())
    }

    #[inline]
    pub fn push(&mut self, links: &mut Vec<Link>, number: usize) {
        let link = Link {
            previous: self.tail,
            next: NONE,
        };
        match links.get_mut(number) {
            Some(place) => *place = link,
            None => extend(links, number, link),
        }
        match present(self.tail) {
            Some(tail) => links[tail].next = number as u32,
            None => self.head = number as u32,
        }
        self.tail = number as u32;
    }

    #[inline]
    pub fn unlink(&mut self, links: &mut [Link], number: usize) {
        let Link { previous, next } = links[number];
        match present(previous) {
            Some(previous) => links[previous].next = next,
            None => self.head = next,
        }
        match present(next) {
            Some(next) => links[next].previous = previous,
            None => self.tail = previous,
        }
    }
}

#[cold]
fn extend(links: &mut Vec<Link>, number: usize, link: Link) {
    links.resize(number + 1, link);
}
