// Float32 approximations of elementary functions, shared by generated code and the microkernels.
// The coefficients, lowest power first, are minimax fits of the relative error.
#pragma once

#include <array>

namespace firesteel::cpu {

// exp(x) = 2^n * P(r), where r = x - n * ln(2) and |r| <= ln(2) / 2.
inline constexpr std::array kExpPolynomial = {
    1.0F, 1.0F, 4.999999372e-01F, 1.666651981e-01F, 4.166833807e-02F, 8.368812835e-03F, 1.381706885e-03F};
inline constexpr float kLog2E = 1.442695041F;
inline constexpr float kLn2High = 0.693145751953125F;  // few enough bits that n * kLn2High is exact
inline constexpr float kLn2Low = 1.428606820e-06F;
inline constexpr float kExpUnderflow = -104.0F;
inline constexpr float kExpOverflow = 89.0F;

// log(1 + f) = f + f^2 * P(f), where 1 + f lies between the square roots of a half and of two.
inline constexpr std::array kLogPolynomial = {-4.999999160e-01F, 3.333395029e-01F,  -2.500175556e-01F,
                                              1.996206937e-01F,  -1.657049797e-01F, 1.491799520e-01F,
                                              -1.430761332e-01F, 8.734896553e-02F};

// sin(r) = r + r^3 * P(r^2), where r = x - n * pi and |r| <= 1.59.
inline constexpr std::array kSinePolynomial = {-1.666665880e-01F, 8.333045656e-03F, -1.980800972e-04F,
                                               2.602099840e-06F};
inline constexpr std::array kPiInParts = {0x1.921fb6p+1F, -0x1.777a5cp-24F, -0x1.ee59dap-49F};
inline constexpr float kSineLimit = 0x1p17F;  // of x, past which the rounding of x / pi matters

/// x * P(x^2) / Q(x^2) within the limit, and +-1 beyond it. The error is below 4e-7.
template <size_t kTerms>
struct OddRational {
  float limit;
  std::array<float, kTerms> numerator;
  std::array<float, kTerms> denominator;
};

inline constexpr OddRational<5> kTanh{
    9.0F,
    {1.0F, 1.338398040e-01F, 3.498996236e-03F, 2.066126527e-05F, 1.341982581e-08F},
    {1.0F, 4.671730189e-01F, 2.589020698e-02F, 3.291038637e-04F, 7.804730938e-07F}};

inline constexpr OddRational<6> kErf{
    3.92F,
    {1.128379167F, 1.898797430e-01F, 5.267933857e-02F, 3.742848129e-03F, 2.843393651e-04F, 2.053882879e-06F},
    {1.0F, 5.016094836e-01F, 1.138914727e-01F, 1.492402467e-02F, 1.156933854e-03F, 3.810227527e-05F}};

}  // namespace firesteel::cpu
