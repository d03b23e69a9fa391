use bareverbs_xio::asynchronous::{Client, Service};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::support::*;

async fn pair(options: SessionOptions) -> (Client, Service) {
    let service = Service::bind_with(&soft0(), ANY_PORT, &few(), &options.clone()).await.unwrap();
    (Client::connect_with(&soft0(), &service.listener().uri(), &few(), &options).await.unwrap(), service)
}

#[tokio::test]
async fn many_tasks_share_a_narrow_connection() {
    let (client, mut service) = pair(patient().send_messages(3).receive_messages(2)).await;
    tokio::spawn(async move {
        while let Some(mut call) = service.next().await {
            let message = std::mem::take(&mut *call);
            call.respond(message);
        }
    });
    let mut tasks = JoinSet::new();
    for number in 0..200 {
        let (client, data) = (client.clone(), pattern(number, number as usize * 100));
        tasks.spawn(async move { assert!(client.call(&data).await.unwrap().to_vec() == data) });
    }
    timeout(PATIENCE, tasks.join_all()).await.unwrap();
    assert_eq!(client.send("one way").await.unwrap().to_vec(), b"one way");
    client.close(PATIENCE).await.unwrap();
    let error = client.call("late").await.unwrap_err();
    assert_eq!((error.kind(), error.into_message().unwrap().to_vec()), (ErrorKind::Closed, b"late".to_vec()));
}

#[tokio::test]
async fn a_dropped_future_withdraws_its_request_and_a_dropped_call_fails_its_own() {
    let (client, mut service) = pair(patient().receive_messages(1)).await;
    let first = tokio::spawn({
        let client = client.clone();
        async move { client.call("first").await }
    });
    let held = service.next().await.unwrap();
    assert!(timeout(Duration::from_millis(5), client.call("withdrawn")).await.is_err());
    let probe = Message::from("expires behind it").with_timeout(Duration::from_millis(5));
    assert_eq!(client.call(probe).await.unwrap_err().kind(), ErrorKind::TimedOut);
    drop(held);
    assert_eq!(first.await.unwrap().unwrap_err().kind(), ErrorKind::Unanswered);
    drop(client.send("last").await.unwrap());
    let last = service.next().await.unwrap();
    assert_eq!((last.to_vec(), last.is_request()), (b"last".to_vec(), false));
}

#[tokio::test]
async fn failures_to_start_are_reported() {
    assert_eq!(Service::bind(&soft0(), "tcp://:0").await.unwrap_err().kind(), ErrorKind::InvalidInput);
    let mut context = Context::with_options(&soft0(), &few()).unwrap();
    let listener = context.bind(ANY_PORT).unwrap();
    context.unbind(&listener);
    assert_eq!(Client::connect(&soft0(), &listener.uri()).await.unwrap_err().kind(), ErrorKind::Refused);
}
