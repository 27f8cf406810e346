//! The limit on the size of an API server's response.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Response, request::Parts};
use hyper::body::{Body, Bytes, Frame, Incoming};
use tower::BoxError;

use crate::util::response_limit::ResponseLimit;

/// For one page of a list, or one event of a watch. etcd takes 1.5 MiB for an object.
const MAX_MEBIBYTES: usize = 24;

pub fn limited(request: &Parts, response: Response<Incoming>) -> Response<LimitedBody> {
    let is_watch = request.uri.query().unwrap_or_default().split('&').any(|pair| pair == "watch=true");
    let is_read_by_line = is_watch || request.extensions.get::<ReadByLine>().is_some();
    let limit = ResponseLimit::new(MAX_MEBIBYTES, is_read_by_line && response.status().is_success());
    response.map(|body| LimitedBody { body, limit })
}

/// Marks a request whose response is read one line at a time.
#[derive(Clone)]
pub struct ReadByLine;

/// A response body that fails once it is over the limit.
pub struct LimitedBody {
    body: Incoming,
    limit: ResponseLimit,
}

impl Body for LimitedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()?;
        if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
            self.limit.add(data)?;
        }
        Poll::Ready(frame.map(Ok))
    }
}
