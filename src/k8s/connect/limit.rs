//! The limit on the size of an API server's answer.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Response, request::Parts};
use hyper::body::{Body, Bytes, Frame, Incoming};
use tower::BoxError;

use crate::util::response_limit::AnswerLimit;

/// A page of a list, or an event of a watch. etcd takes 1.5 MiB for an object.
const MAX_MEBIBYTES: usize = 24;

pub fn limited(request: &Parts, answer: Response<Incoming>) -> Response<LimitedBody> {
    let is_watch = request.uri.query().unwrap_or_default().split('&').any(|pair| pair == "watch=true");
    let is_read_by_line = is_watch || request.extensions.get::<ReadByLine>().is_some();
    let limit = AnswerLimit::new(MAX_MEBIBYTES, is_read_by_line && answer.status().is_success());
    answer.map(|body| LimitedBody { body, limit })
}

/// Marks a request whose answer is read one line at a time.
#[derive(Clone)]
pub struct ReadByLine;

pub struct LimitedBody {
    body: Incoming,
    limit: AnswerLimit,
}

impl Body for LimitedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?;
        if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
            self.limit.take(data)?;
        }
        Poll::Ready(frame.map(Ok))
    }
}
