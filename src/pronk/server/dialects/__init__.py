"""One module for each kind of request body: it becomes engine requests, whose results become the answer.

Without HTTP, for `ChatBody`, `CompletionBody` and the others:

    try:
        body = ChatBody.read(fields)
        exchange = body.exchange(catalog.find(body.model))
        handles = [exchange.target.model.submit(request) for request in exchange.requests]
        status, answer = 200, exchange.response([result for handle in handles for result in handle.results()])
    except pronk.Error as error:
        problem = Problem.of(error, fields)
        status, answer = problem.status, problem.for_openai()
"""
