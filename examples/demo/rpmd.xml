<!-- One trajectory of thermostatted ring-polymer MD (TRPMD): 16 beads at 300 K, for 1 ps.
     It starts with every bead at the given geometry and with thermal velocities. That is not a
     sample of the canonical ensemble, so averages over this trajectory are only approximate.
     README.md has the commands that run it. -->
<simulation verbosity="low">
  <output prefix="rpmd">
    <properties stride="4" filename="out">
      [ step, time{femtosecond}, conserved{electronvolt}, temperature{kelvin},
        potential{electronvolt}, kinetic_cv{electronvolt} ]
    </properties>
    <trajectory stride="20" filename="pos" format="xyz" cell_units="angstrom">positions{angstrom}</trajectory>
    <trajectory stride="20" filename="spread" extra_type="energy_spread" bead="0">extras</trajectory>
  </output>
  <total_steps>4000</total_steps>
  <prng><seed>1</seed></prng>
  <ffsocket name="nnpes" mode="unix" pbc="false">
    <address>formaldehyde</address>
    <!-- All beads in one message: several times as fast as one at a time. -->
    <batch_size>16</batch_size>
  </ffsocket>
  <system>
    <initialize nbeads="16">
      <file mode="xyz" units="angstrom">start.xyz</file>
      <cell mode="abc" units="angstrom">[ 30, 30, 30 ]</cell>
      <velocities mode="thermal" units="kelvin">300</velocities>
    </initialize>
    <forces><force forcefield="nnpes"/></forces>
    <ensemble><temperature units="kelvin">300</temperature></ensemble>
    <motion mode="dynamics">
      <dynamics mode="nvt">
        <timestep units="femtosecond">0.25</timestep>
        <!-- pile_lambda damps the ring polymer's internal modes. tau acts on the centroid alone,
             and at this value its friction and noise are exactly zero. A tau of 50 gives PIMD,
             which samples the canonical ensemble but has no physical dynamics. -->
        <thermostat mode="pile_l">
          <tau units="femtosecond">1e30</tau>
          <pile_lambda>0.5</pile_lambda>
        </thermostat>
      </dynamics>
    </motion>
  </system>
</simulation>
