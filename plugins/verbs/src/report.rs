//! Whoever hears what a transport finds: the host, or the self-test.

use memlane_plugin_api::{
    Connection, Cookie, Error, Events, Loan, TagFragment, TagReceived, TagRendezvous, Token,
};

/// Each method is that of [`Events`].
pub trait Report {
    fn accepted(&mut self, connection: Connection) -> Cookie;
    fn message(&mut self, cookie: Cookie, data: &[u8]);
    fn completed(&mut self, token: Token, result: Result<u64, &Error>);
    fn failed(&mut self, cookie: Cookie, error: &Error);
    fn tag_consumed(&mut self, receive: Token);
    fn tag_completed(&mut self, receive: Token, result: Result<TagReceived, &Error>);
    fn tag_eager(&mut self, fragment: &TagFragment<'_>, host_word: &mut u64, loan: Loan) -> bool;
    fn tag_rendezvous(
        &mut self,
        receive: Token,
        rendezvous: &TagRendezvous<'_>,
        loan: Loan,
    ) -> bool;
}

impl Report for Events<'_> {
    fn accepted(&mut self, connection: Connection) -> Cookie {
        self.accepted(connection)
    }

    #[inline]
    fn message(&mut self, cookie: Cookie, data: &[u8]) {
        self.message(cookie, data);
    }

    #[inline]
    fn completed(&mut self, token: Token, result: Result<u64, &Error>) {
        self.completed(token, result);
    }

    fn failed(&mut self, cookie: Cookie, error: &Error) {
        self.failed(cookie, error);
    }

    fn tag_consumed(&mut self, receive: Token) {
        self.tag_consumed(receive);
    }

    fn tag_completed(&mut self, receive: Token, result: Result<TagReceived, &Error>) {
        self.tag_completed(receive, result);
    }

    fn tag_eager(&mut self, fragment: &TagFragment<'_>, host_word: &mut u64, loan: Loan) -> bool {
        self.tag_eager(fragment, host_word, loan)
    }

    fn tag_rendezvous(
        &mut self,
        receive: Token,
        rendezvous: &TagRendezvous<'_>,
        loan: Loan,
    ) -> bool {
        self.tag_rendezvous(receive, rendezvous, loan)
    }
}

/// For a transport that closes.
pub struct Nobody;

impl Report for Nobody {
    fn accepted(&mut self, _: Connection) -> Cookie {
        Cookie(0)
    }

    fn message(&mut self, _: Cookie, _: &[u8]) {}

    fn completed(&mut self, _: Token, _: Result<u64, &Error>) {}

    fn failed(&mut self, _: Cookie, _: &Error) {}

    fn tag_consumed(&mut self, _: Token) {}

    fn tag_completed(&mut self, _: Token, _: Result<TagReceived, &Error>) {}

    fn tag_eager(&mut self, _: &TagFragment<'_>, _: &mut u64, _: Loan) -> bool {
        false
    }

    fn tag_rendezvous(&mut self, _: Token, _: &TagRendezvous<'_>, _: Loan) -> bool {
        false
    }
}
