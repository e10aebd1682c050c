//! Charging answers to their callers, for as long as the agent holds them.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{HeaderMap, body::Frame};
use tonic::body::Body;

use super::SMALL_BODY_BYTES;
use crate::fair::{Held, Owner, Quota};

/// A message is held until its caller has read it.
struct Unread {
    message: Bytes,
    _call: Option<Held>,
    _charge: Option<Arc<Held>>,
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.message
    }
}

/// Ends the call with the refusal in place of a message that `quota` has no room for. `call` goes with the first one.
pub fn charged(body: Body, mut call: Option<Held>, quota: Arc<Quota>, owner: Owner) -> Body {
    // tonic keeps the buffer of a stream's largest message until the stream ends.
    let (mut largest, mut kept) = (0, None::<Arc<Held>>);
    Body::new(body.map_frame(move |frame: Frame<Bytes>| {
        let charge = frame.data_ref().map(Bytes::len).filter(|size| *size > SMALL_BODY_BYTES).map(|size| {
            largest = size.max(largest);
            drop(kept.take());
            quota.take_many(owner, largest).map(Arc::new).inspect(|charge| kept = Some(charge.clone()))
        });
        match charge.transpose() {
            Ok(None) if call.is_none() => frame,
            Ok(_charge) => frame.map_data(|message| Bytes::from_owner(Unread { message, _call: call.take(), _charge })),
            Err(refusal) => {
                let mut trailers = HeaderMap::new();
                // It percent-encodes the message, so nothing in it can be invalid.
                let _ = refusal.add_header(&mut trailers);
                Frame::trailers(trailers)
            }
        }
    }))
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};
    use http_body_util::StreamBody;
    use tonic::Status;

    use super::*;
    use crate::api::ANSWER_BYTES;

    #[test]
    fn a_large_message_is_charged_until_it_is_read_and_its_stream_has_ended() {
        let (quota, owner) = (Quota::new("bytes", ANSWER_BYTES), Owner { uid: 1, pid: 1 });
        let sizes = [SMALL_BODY_BYTES, SMALL_BODY_BYTES + 1, 90_000, 20_000, 1];
        let frames = sizes.map(|size| Ok::<_, Status>(Frame::data(Bytes::from(vec![0; size]))));
        let mut body = charged(Body::new(StreamBody::new(stream::iter(frames))), None, quota.clone(), owner);
        let mut next = || body.frame().now_or_never().unwrap().unwrap().unwrap();
        for held in [0, SMALL_BODY_BYTES + 1, 90_000] {
            drop(next());
            assert_eq!(quota.in_use(), held);
        }
        let unread = next();
        drop(body);
        assert_eq!(quota.in_use(), 90_000);
        drop(unread);
        assert_eq!(quota.in_use(), 0);
    }

    #[test]
    fn a_process_has_1_gib_and_all_have_4() {
        let quota = Quota::new("bytes", ANSWER_BYTES);
        let take = |uid, bytes| quota.take_many(Owner { uid, pid: 1 }, bytes).ok();
        assert!(take(0, (1 << 30) + 1).is_none());
        let mut held: Vec<_> = (0..3).map(|uid| take(uid, 1 << 30).unwrap()).collect();
        held.extend((3..40).filter_map(|uid| take(uid, ((4_usize << 30) - quota.in_use()).div_ceil(2).max(1))));
        assert_eq!(quota.in_use(), 4 << 30);
    }
}
