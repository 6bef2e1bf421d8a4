// The loop of a skill file in C++: it walks a T1 forward for 10 s on a stock rcssservermj.
//
//     g++ -std=c++17 walk.cpp -lonnxruntime -o walk && ./walk walk.onnx 60000

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <onnxruntime_cxx_api.h>

#include <array>
#include <cmath>
#include <iostream>
#include <regex>
#include <sstream>

const char* const MOTORS[] = {"he1",  "he2",  "lae1", "lae2", "lae3", "lae4", "rae1", "rae2",
                              "rae3", "rae4", "te1",  "lle1", "lle2", "lle3", "lle4", "lle5",
                              "lle6", "rle1", "rle2", "rle3", "rle4", "rle5", "rle6"};

class Skill {
  Ort::Env env;
  Ort::Session model;
  std::vector<float> state;  // zeros to begin

  static Ort::Value row(std::vector<float>& values) {
    const int64_t shape[] = {1, static_cast<int64_t>(values.size())};
    auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    return Ort::Value::CreateTensor(memory, values.data(), values.size(), shape, 2);
  }

 public:
  bool done = false;

  explicit Skill(const char* path) : model(nullptr) {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    model = Ort::Session(env, path, options);
    state.resize(model.GetInputTypeInfo(2).GetTensorTypeAndShapeInfo().GetShape()[1]);
  }

  std::string step(std::vector<float> sensors, std::vector<float> command) {
    const char *inputs[] = {"sensors", "command", "state"}, *outputs[] = {"motors", "next_state", "done"};
    std::array values = {row(sensors), row(command), row(state)};
    auto results = model.Run(Ort::RunOptions(), inputs, values.data(), 3, outputs, 3);
    std::copy_n(results[1].GetTensorData<float>(), state.size(), state.begin());
    done = *results[2].GetTensorData<float>() > 0;
    std::ostringstream message;
    const float* motor = results[0].GetTensorData<float>();
    for (const char* name : MOTORS) {
      message << std::fixed << "(" << name << " " << motor[0] << " 0 " << motor[1] << " " << motor[2] << " 0)";
      motor += 3;
    }
    return message.str();
  }
};

// Send one message, and return the 59 sensor values of the next percept. Each is preceded by its length.
std::vector<float> ask(int server, const std::string& message) {
  uint32_t size = htonl(message.size());
  const std::string framed = std::string(reinterpret_cast<char*>(&size), 4) + message;
  if (send(server, framed.data(), framed.size(), MSG_NOSIGNAL) < 0 || recv(server, &size, 4, MSG_WAITALL) != 4)
    throw std::runtime_error("the server hung up");
  std::string percept(ntohl(size), 0);
  recv(server, percept.data(), percept.size(), MSG_WAITALL);
  static const std::regex sensor(R"(\((?:q|p|rt|a|ax|vx) ([^()]+)\))");
  std::vector<float> sensors;
  for (std::sregex_iterator match(percept.begin(), percept.end(), sensor), end; match != end; ++match) {
    std::istringstream numbers(match->str(1));
    for (float number; numbers >> number;) sensors.push_back(number);
  }
  return sensors;
}

int main(int count, char** arguments) try {
  if (count != 3) throw std::runtime_error("usage: walk FILE.onnx PORT");
  Skill walk(arguments[1]);
  sockaddr_in address{};  // filled by name, as its fields differ from one system to another
  address.sin_family = AF_INET;
  address.sin_port = htons(std::stoi(arguments[2]));
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  const int server = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
  setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  if (connect(server, reinterpret_cast<const sockaddr*>(&address), sizeof address))
    throw std::runtime_error("no server listens on that port");
  auto sensors = ask(server, "(init T1 ppomux 1)");
  for (int cycle = 0; cycle < 500; ++cycle)
    sensors = ask(server, (cycle ? "" : "(beam -15 3 0)") + walk.step(sensors, {1, 0, 0}));
  std::cout << "walked " << std::hypot(sensors[4] + 15, sensors[5] - 3) << " m\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
