import pytest

from tests.encoders.readers import AgUi, AiSdk, Node, OpenAiChat


@pytest.fixture(scope="session")
def node():
    node = Node()
    yield node
    node.close()


@pytest.fixture
def ag_ui(node):
    return AgUi(node)


@pytest.fixture
def ai_sdk(node):
    return AiSdk(node)


@pytest.fixture
def openai_chat():
    return OpenAiChat()


@pytest.fixture(params=["ag_ui", "ai_sdk", "openai_chat"])
def client(request):
    return request.getfixturevalue(request.param)
