//! A kube client whose answers have a limit on their size.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use hyper::body::{Body, Bytes, Frame};
use kube::client::{Body as RequestBody, ClientBuilder, DynBody};
use tower::{BoxError, Service, layer::layer_fn};

use crate::answer_limit::AnswerLimit;

/// A page of a list, or an event of a watch. etcd takes 1.5 MiB for an object.
const MAX_MEBIBYTES: usize = 24;

pub fn client(config: kube::Config) -> kube::Result<kube::Client> {
    Ok(ClientBuilder::try_from(config)?.with_layer(&layer_fn(Limited)).build())
}

struct Limited<S>(S);

impl<S> Service<Request<RequestBody>> for Limited<S>
where
    S: Service<Request<RequestBody>, Response = Response<Box<DynBody>>, Future: Send + 'static>,
{
    type Response = Response<LimitedBody>;
    type Error = S::Error;
    type Future = futures::future::BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        let is_watch = request.uri().query().unwrap_or_default().split('&').any(|pair| pair == "watch=true");
        let is_read_by_line = is_watch || request.extensions().get::<ReadByLine>().is_some();
        let response = self.0.call(request);
        Box::pin(async move {
            let response = response.await?;
            let limit = AnswerLimit::new(MAX_MEBIBYTES, is_read_by_line && response.status().is_success());
            Ok(response.map(|body| LimitedBody { body, limit }))
        })
    }
}

/// Marks a request whose answer is read one line at a time.
#[derive(Clone)]
pub struct ReadByLine;

struct LimitedBody {
    body: Box<DynBody>,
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
