//! A call's replies, each of which goes to the turn whose id it has.

use std::time::Instant;

use http::header::{CONTENT_LENGTH, HeaderMap};

use super::Call;
use crate::dialect::{KserveMessage, MessageKind};
use crate::error::{Interrupt, ServerFault};
use crate::session::http2::grpc::framing::{Decoded, FrameError, Framer};
use crate::session::http2::grpc::{is_grpc, status};
use crate::session::http2::guard::Guard;
use crate::session::http2::messages::{Head, Part};

impl Call {
    pub(super) fn read_reply(&mut self, part: Part, now: Instant) {
        if !matches!(part, Part::Body(_)) {
            self.note_reload(now);
        }
        let read = match part {
            Part::Head(head) => self.read_head(head, now),
            Part::Body(bytes) => {
                self.replies.push(&bytes);
                self.read_messages(now)
            }
            Part::End(Some(trailers)) if self.replies.len() == 0 => {
                self.read_trailers(trailers, now);
                Ok(())
            }
            Part::End(_) => Err(ServerFault::Died),
            Part::Failed(end) => Err(end.into()),
        };
        if let Err(fault) = read {
            self.stop(Interrupt::from(fault).into(), now);
        }
    }

    /// The server has no more for the open turn at `index`.
    pub(super) fn finish_turn(&mut self, index: usize, now: Instant) {
        let mut turn = self.open.remove(index);
        turn.end_reply(now);
        self.answered.push_back(turn);
    }

    fn read_head(&mut self, mut head: Head, now: Instant) -> Result<(), ServerFault> {
        head.headers.remove(CONTENT_LENGTH);
        if !self.is_streamed {
            head.headers
                .extend(self.open.first().and_then(|turn| status::id_header(&turn.exchange)));
        }
        if head.headers.contains_key("grpc-status") {
            self.read_trailers(head.headers, now);
        } else if head.status.is_success() && is_grpc(&head.headers) {
            self.replies = Framer::new(&head.headers);
            status::mask_metadata(&mut head.headers, &self.profiles);
            self.reply_head = Some(head);
        } else {
            return Err(ServerFault::NoGrpc(head.status.as_u16()));
        }
        Ok(())
    }

    fn read_messages(&mut self, now: Instant) -> Result<(), ServerFault> {
        let (kind, limit) = match self.is_streamed {
            true => (MessageKind::StreamReply, self.limits.reply.min(self.limits.event as u64)),
            false => (MessageKind::Reply, self.limits.reply),
        };
        let event_limit = self.limits.event;
        let fault = |error| match error {
            FrameError::TooLarge(limit) if limit == event_limit as u64 => {
                ServerFault::EventTooLarge(event_limit)
            }
            FrameError::TooLarge(limit) => ServerFault::TooLarge(limit),
            FrameError::Encoding => ServerFault::Encoding,
            FrameError::Protobuf(error) => error.into(),
        };
        while let Some(frame) = self.replies.next(limit).map_err(fault)? {
            self.deliver(frame.decode(kind, limit).map_err(fault)?, now)?;
        }
        Ok(())
    }

    fn deliver(&mut self, reply: Decoded, now: Instant) -> Result<(), ServerFault> {
        let id = reply.message.id();
        let is_alone =
            matches!(&self.open[..], [turn] if turn.server_id.is_some()) && !self.has_evicted;
        // Not every server repeats the id.
        let is_unnamed = id.is_empty() || !self.is_streamed;
        // Such an error need not belong to the request whose id is empty.
        let is_anonymous =
            is_unnamed && !reply.message.error().is_empty() && reply.message.is_final().is_none();
        let named = self.find_open(id).filter(|_| !is_anonymous);
        match named.or((is_alone && is_unnamed).then_some(0)) {
            Some(index) => {
                if self.open[index].read_reply(reply, now)? {
                    self.finish_turn(index, now);
                }
            }
            None if !reply.message.error().is_empty() => {
                self.has_stray_error = true;
                self.note_reload(now);
                let error = status::mask(reply.message.error().as_bytes(), &self.profiles);
                let error = KserveMessage::of_error(String::from_utf8_lossy(&error).into_owned());
                Decoded::own(error).write(&mut self.stray_errors);
            }
            // This may follow an error, which has ended its turn already.
            None if reply.message.is_empty() && reply.message.is_final() == Some(true) => {}
            None => return Err(ServerFault::UnknownId),
        }
        Ok(())
    }

    /// The call's end is that of each open turn. What they hold is dropped unless all went well.
    fn read_trailers(&mut self, mut trailers: HeaderMap, now: Instant) {
        let is_complete = status::is_ok(&trailers) && !self.has_stray_error;
        self.decoding = None;
        for mut turn in self.open.drain(..) {
            if is_complete && turn.exchange.awaits_server() {
                turn.end_reply(now);
            } else if !turn.exchange.has_ended() {
                turn.exchange.fail(ServerFault::Reported, now);
                turn.forget();
            }
            self.answered.push_back(turn);
        }
        status::mask_metadata(&mut trailers, &self.profiles);
        self.trailers = Some(trailers);
    }
}
