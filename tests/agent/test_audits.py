import pytest

from quantum_agents.audits import AUDIT_SECONDS, Audits


def test_a_question_brings_a_quick_audit_forward():
    audits = Audits(0)
    audits.ran(10, 10.01)
    assert audits.due == 10.01 + AUDIT_SECONDS
    audits.hasten()
    assert audits.due == 11.01


@pytest.mark.parametrize("seconds", [0.01, 0.3, 1])
def test_questions_without_end_leave_most_of_the_time_for_wiring(seconds):
    audits = Audits(0)
    for _ in range(100):
        audits.hasten()
        audits.ran(audits.due, audits.due + seconds)
    assert 100 * seconds / audits.due < 0.2
