//! The messages that wait for a receive, in the order of their arrival.
//!
//! The newest stand in a plain queue whose head is tried first, and are filed when a receive misses it.
//! A message does not know which masks will be used on it. So a search walks the shortest list that
//! any index offers it, and an index is built once searches have wasted as many steps as that takes.
//! Classes share an index, on the bits that they have in common, if those tell the messages apart.
//! An index goes when keeping it up has cost more than building it again would.

use slab::Slab;

use super::index::Index;
use super::list::{Link, List};
use super::{Class, Label, Pattern, WALK};
use crate::queue::{Entry, Near, Queue, Vacancy};

/// Each takes about 24 bytes for a message.
const MOST_INDEXES: usize = 32;
/// So many keep their memory while unused, so that a steady state does not allocate.
const KEPT_INDEXES: usize = 4;

pub struct Unexpected<T> {
    queue: Queue<(Label, T)>,
    /// The filed ones, all older than those in the queue.
    messages: Slab<(Label, T)>,
    arrivals: List,
    links: Vec<Link>,
    indexes: Vec<Index>,
    unused: Vec<Index>,
    /// Counts the searches that may use an index, and the removals that keep one up.
    clock: usize,
    /// The messages that searches have passed over, beyond `WALK` each, since the last build.
    wasted: usize,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            queue: Queue::default(),
            messages: Slab::new(),
            arrivals: List::EMPTY,
            links: Vec::new(),
            indexes: Vec::new(),
            unused: Vec::new(),
            clock: 0,
            wasted: 0,
        }
    }
}

impl<T> Unexpected<T> {
    #[inline]
    pub fn push(&mut self, label: Label, value: T) {
        self.queue.push_back((label, value));
    }

    pub fn len(&self) -> usize {
        self.messages.len() + self.queue.len()
    }

    /// The oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let filed = (self.arrivals.iter(&self.links)).map(|number| &self.messages[number]);
        filed.chain(self.queue.as_slice()).map(|entry| &entry.1)
    }

    /// The oldest message that fits `pattern`.
    pub fn peek(&mut self, pattern: &Pattern) -> Option<&T> {
        self.find(pattern).map(|number| &self.messages[number].1)
    }

    /// Every message, in no order.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let filed = self.messages.iter_mut().map(|(_, entry)| entry);
        (filed.chain(self.queue.as_mut_slice())).map(|(_, value)| value)
    }

    /// Where `push` would put a message, if it would make no call.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_, (Label, T)>> {
        self.queue.vacancy()
    }

    /// What `take` would remove, as far as that needs only a look at the oldest message.
    #[inline(always)]
    pub fn find_first(&mut self, pattern: Pattern) -> Near<Entry<'_, (Label, T), 1>> {
        match self.messages.is_empty() {
            true => (self.queue).find_near_front(|(label, _)| pattern.fits(label)),
            false => Near::Unknown,
        }
    }

    /// Removes the oldest message that fits `pattern`.
    #[inline]
    pub fn take(&mut self, pattern: Pattern) -> Option<T> {
        match self.find_first(pattern) {
            Near::Found(entry) => Some(entry.remove().1),
            Near::Absent => None,
            Near::Unknown => self.take_filed(&pattern),
        }
    }

    fn take_filed(&mut self, pattern: &Pattern) -> Option<T> {
        let number = self.find(pattern)?;
        self.arrivals.unlink(&mut self.links, number);
        if !self.indexes.is_empty() {
            self.unindex(number);
        }
        Some(self.messages.remove(number).1)
    }

    #[inline(never)]
    fn index(&mut self, number: usize) {
        for place in 0..self.indexes.len() {
            let index = &mut self.indexes[place];
            if index.has_room_for(self.messages.len()) {
                index.push(&self.messages[number].0, number);
            } else {
                self.build(place, self.indexes[place].class);
            }
        }
    }

    #[inline(never)]
    fn unindex(&mut self, number: usize) {
        for index in &mut self.indexes {
            index.unlink(&self.messages[number].0, number);
        }
        self.clock += 1;
        self.drop_idle_indexes(self.messages.len() - 1);
    }

    fn drop_idle_indexes(&mut self, messages: usize) {
        let is_idle = |index: &Index| self.clock - index.last_use > 4 * messages;
        while let Some(place) = self.indexes.iter().position(is_idle) {
            let index = self.indexes.swap_remove(place);
            if self.unused.len() < KEPT_INDEXES {
                self.unused.push(index);
            }
        }
    }

    /// Files the queue, and then searches.
    fn find(&mut self, pattern: &Pattern) -> Option<usize> {
        while let Some(message) = self.queue.pop_front() {
            let number = self.messages.insert(message);
            self.arrivals.push(&mut self.links, number);
            if !self.indexes.is_empty() {
                self.index(number);
            }
        }
        let oldest = self.arrivals.head()?;
        if pattern.fits(&self.messages[oldest].0) {
            return Some(oldest);
        }
        self.search(pattern)
    }

    #[inline(never)]
    fn search(&mut self, pattern: &Pattern) -> Option<usize> {
        let (class, count) = (pattern.class(), self.messages.len());
        let (mut shortest, mut used) = ((self.arrivals, &*self.links, count), None);
        for (place, index) in self.indexes.iter().enumerate() {
            if shortest.2 > WALK && class.includes(index.class) {
                let candidates = index.candidates(&pattern.label);
                if candidates.2 < shortest.2 {
                    (shortest, used) = (candidates, Some(place));
                }
            }
        }
        let (list, links, _) = shortest;
        let mut steps = 0_usize;
        let found = list.iter(links).find(|&number| {
            steps += 1;
            pattern.fits(&self.messages[number].0)
        });
        self.clock += 1;
        if let Some(place) = used {
            self.indexes[place].last_use = self.clock;
        }
        self.wasted += steps.saturating_sub(WALK);
        if steps > WALK && self.wasted >= count * (1 + self.indexes.len()) {
            self.serve(pattern);
        }
        found
    }

    /// Narrows an index so that it serves `pattern` too, or else adds one.
    #[cold]
    fn serve(&mut self, pattern: &Pattern) {
        self.wasted = 0;
        self.drop_idle_indexes(self.messages.len());
        let class = pattern.class();
        let misfits = |shared: Class| {
            let key = shared.key(&pattern.label);
            let labels = (self.arrivals.iter(&self.links)).map(|number| &self.messages[number].0);
            (labels.filter(|label| shared.key(label) == key && !pattern.fits(label))).count()
        };
        let shared = (self.indexes.iter().enumerate())
            .filter(|(_, index)| !class.includes(index.class))
            .map(|(place, index)| (place, class.shared_with(index.class)))
            .map(|(place, shared)| (misfits(shared), place, shared))
            .min_by_key(|&(misfits, ..)| misfits);
        let is_full = self.indexes.len() == MOST_INDEXES;
        let (place, class) = match shared {
            Some((misfits, place, shared)) if misfits <= WALK / 2 || is_full => (place, shared),
            _ if is_full => (self.clock % MOST_INDEXES, class),
            _ => {
                self.indexes.push(self.unused.pop().unwrap_or_default());
                (self.indexes.len() - 1, class)
            }
        };
        self.indexes[place].last_use = self.clock;
        self.build(place, class);
    }

    #[cold]
    fn build(&mut self, place: usize, class: Class) {
        let index = &mut self.indexes[place];
        index.reset(class, self.messages.len());
        for number in self.arrivals.iter(&self.links) {
            index.push(&self.messages[number].0, number);
        }
    }
}
