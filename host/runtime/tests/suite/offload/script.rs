//! Seeded scripts of sends, receives, cancels and progress.

use fastrand::Rng;

use super::EAGER;

/// Workers 1 and 2 use the NIC from the start. These make their first contact late.
pub const LATECOMER: usize = 3;
pub const BY_TCP: usize = 4;
/// The receiver sends to itself too.
pub const SENDERS: usize = 5;

/// A tag has a family, a choice of four that receives look at, and the message's own number.
const FAMILY: u32 = 24;
const CHOICE: u32 = 16;
pub const NUMBER: u64 = (1 << CHOICE) - 1;
const WIDE: u64 = 1 << 60;

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub sender: usize,
    pub tag: u64,
    pub length: usize,
    pub immediate: Option<u64>,
    pub is_synchronous: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub source: Option<usize>,
    pub tag: u64,
    pub mask: u64,
    pub room: usize,
}

impl Receive {
    pub fn fits(&self, message: &Message) -> bool {
        (self.tag ^ message.tag) & self.mask == 0
            && self.source.is_none_or(|source| source == message.sender)
    }
}

#[derive(Clone, Copy)]
pub enum Action {
    Send(usize),
    Post(usize),
    Cancel(usize),
    /// The sender makes contact, and sends no message.
    Greet(usize),
    Progress(usize, u32),
}

#[derive(Default)]
pub struct Script {
    pub messages: Vec<Message>,
    pub receives: Vec<Receive>,
    pub actions: Vec<Action>,
}

impl Script {
    /// Unless it is `contested`, each sender has its own family of tags. Which message takes which
    /// receive then depends on the two orders alone, and not on any timing.
    pub fn new(seed: u64, is_contested: bool) -> Self {
        const ROUNDS: usize = 120;
        let (mut random, mut script) = (Rng::with_seed(seed), Self::default());
        let joins = [
            3 * ROUNDS / 4 + random.usize(..ROUNDS),
            0,
            0,
            random.usize(..ROUNDS),
            ROUNDS / 2 + random.usize(..ROUNDS),
        ];
        let mut later = Vec::new();
        for round in 0..ROUNDS {
            let sender = random
                .choice(
                    (0..SENDERS)
                        .filter(|&sender| joins[sender] <= round)
                        .collect::<Vec<_>>(),
                )
                .unwrap();
            let family = if is_contested {
                random.u64(..2)
            } else {
                sender as u64
            };
            let wide = if random.u8(..16) == 0 { WIDE } else { 0 };
            let tag = wide | family << FAMILY | random.u64(..4) << CHOICE;
            let lengths = [0, 8, 100, 700, 1500, EAGER, EAGER + 1, 9000, 70_000];
            let length = random.choice(lengths).unwrap();
            let (immediate, is_synchronous) = (
                (random.u8(..4) == 0).then(|| random.u64(..3)),
                random.u8(..8) == 0,
            );
            script.messages.push(Message {
                sender,
                tag: tag | round as u64,
                length,
                immediate,
                is_synchronous,
            });
            let ignored = match random.u8(..16) {
                0 => WIDE,
                1..=6 => 3 << CHOICE,
                7..=8 => 1 << CHOICE,
                _ => 0,
            };
            let room = if random.bool() {
                70_000
            } else {
                random.choice(lengths).unwrap()
            };
            script.receives.push(Receive {
                source: random.bool().then_some(sender),
                tag,
                mask: !(ignored | NUMBER),
                room,
            });

            // Either may come first, and the other at once or some rounds on.
            later.extend([Action::Send(round), Action::Post(round)]);
            while !later.is_empty()
                && (random.u8(..5) > 1 || later.len() > 12 || round + 1 == ROUNDS)
            {
                let is_send = random.bool();
                let place = later
                    .iter()
                    .position(|action| matches!(action, Action::Send(_)) == is_send);
                let action = later.remove(place.unwrap_or(0));
                script.actions.push(action);
                for _ in 0..random.u8(..3) {
                    let worker = if random.bool() {
                        0
                    } else {
                        random.usize(..SENDERS)
                    };
                    script
                        .actions
                        .push(Action::Progress(worker, random.u32(1..4)));
                }
                if let (Action::Post(index), 0) = (action, random.u8(..8)) {
                    script
                        .actions
                        .push(Action::Cancel(index.saturating_sub(random.usize(..4))));
                }
            }
        }
        script
    }

    /// Receives from any source are on the list when another sender turns up, and takes them off.
    pub fn intrusion(seed: u64) -> Self {
        const COUNT: usize = 14;
        let (mut random, mut script) = (Rng::with_seed(seed), Self::default());
        // In a burst, the NIC still has messages to match while the receives leave its list.
        let is_burst = random.bool();
        let intruder = if is_burst {
            random.choice([0, BY_TCP]).unwrap()
        } else {
            LATECOMER
        };
        script.receives = vec![
            Receive {
                source: None,
                tag: 0,
                mask: !NUMBER,
                room: EAGER
            };
            COUNT
        ];
        script
            .actions
            .extend((0..COUNT).flat_map(|index| [Action::Post(index), Action::Progress(0, 2)]));
        script.actions.push(Action::Greet(intruder));
        for _ in 0..if is_burst { 8 } else { random.u8(..6) } {
            script
                .actions
                .extend([Action::Progress(0, 1), Action::Progress(intruder, 1)]);
        }
        for number in 0..COUNT {
            let is_intruder = if is_burst { number == 0 } else { random.bool() };
            let sender = if is_intruder { intruder } else { 1 };
            script.messages.push(Message {
                sender,
                tag: number as u64,
                length: 8,
                immediate: None,
                is_synchronous: false,
            });
            script.actions.push(Action::Send(number));
            script
                .actions
                .push(Action::Progress(intruder, random.u32(..3)));
            let is_looking = !is_burst && random.u8(..6) == 0;
            script.actions.push(Action::Progress(0, is_looking.into()));
        }
        script
    }
}
