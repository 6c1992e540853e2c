#include "commands/plan/request_trace.hpp"

#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

/// Each form of the trace has these two requests.
void check_two_requests(const std::string& text) {
  CAPTURE(text);
  const std::vector<ServedRequest> requests = read_request_trace("trace", text);
  REQUIRE(requests.size() == 2);
  CHECK(requests[0].arrival_s == 0);
  CHECK(requests[0].input_len == 300);
  CHECK(requests[0].output_len == 20);
  CHECK(requests[1].arrival_s == doctest::Approx(1.5));
  CHECK(requests[1].input_len == 1200);
  CHECK(requests[1].output_len == 7);
}

void check_bad_trace(const std::string& text, const Words& parts) {
  check_refused([&] { read_request_trace("trace", text); }, parts);
}

TEST_CASE("the forms of published traces give the same requests") {
  check_two_requests("arrival_s,input_len,output_len\n10,300,20\n11.5,1200,7\n");
  check_two_requests("output_tokens\tprompt_tokens\tarrival (ms)\n7\t1200\t1500\n20\t300\t0\n");
  check_two_requests(
      "Requests of May\n\nTime;Input tokens;Output tokens\n0,5;300;20\n2;1200;7\n;;");
  check_two_requests(
      "TIMESTAMP,ContextTokens,GeneratedTokens\n"
      "2023-12-31 23:59:59.2500000,300,20\n2024-01-01 00:00:00.7500000,1200,7\n");
  check_two_requests(
      "TIMESTAMP,ContextTokens,GeneratedTokens\n"
      "2024-05-10 02:00:00+02:00,300,20\n2024-05-10T00:00:01.5Z,1200,7\n");
  check_two_requests(
      "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
      "5,A,300,20,320,API log\n6,A,90,0,90,API log\n6.5,B,1200,7,1207,Conversation log\n");
  check_two_requests(R"({"timestamp": 0, "input_length": 300, "output_length": 20, "hash_ids": [1]}
{"timestamp": 1500, "input_length": 1200, "output_length": 7, "hash_ids": []})");
  check_two_requests(R"([{"arrival_s": 0, "input_len": 300, "output_len": 20},
                         {"arrival_s": "1.5", "input_len": 1200.0, "output_len": 7}])");
}

TEST_CASE("only the first requests of a trace are read if that is asked for") {
  CHECK(read_request_trace("trace", "time,input_len,output_len\n0,1,1\n1,2,2\nbroken", 2).size() ==
        2);
}

TEST_CASE("a bad trace is refused with its line and its field") {
  const std::string header = "arrival_s,input_len,output_len\n";
  check_bad_trace("", {"trace", "time of arrival"});
  check_bad_trace(header, {"no request"});
  check_bad_trace("arrival_s,input_len\n0,5\n", {"line 1", "length of the output"});
  check_bad_trace(header + "0,5,5\n1,5\n", {"line 3", "2 cells"});
  check_bad_trace(header + "0,-5,5\n", {"line 2", "input_len", "'-5'"});
  check_bad_trace(header + "# May\n#DIV/0!,5,5\n", {"line 3", "arrival_s"});
  check_bad_trace(header + "0,5,2.5\n", {"line 2", "output_len"});
  check_bad_trace(header + "01/02/2024 10:00,5,5\n", {"line 2", "arrival_s", "2024-05-10"});
  check_bad_trace(header + "2024-02-30 10:00:00,5,5\n", {"line 2", "arrival_s"});
  check_bad_trace(header + "0,5,5\n1e12,5,5\n", {"more than a year", "arrival_ms"});
  check_bad_trace(R"({"arrival_s": 0, "input_len": null, "output_len": 1})",
                  {"line 1", "input_len"});
}

}  // namespace
}  // namespace tp_plan::testing
